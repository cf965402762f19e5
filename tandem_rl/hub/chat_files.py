"""Reads a checkpoint's tokenizer, chat template and end tokens as transformers does."""

import dataclasses
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tandem_rl.console import UserError
from tandem_rl.hub.chat import RAW, Chat, ChatFiles
from tandem_rl.hub.tensor_files import read_json

TEMPLATES = "additional_chat_templates/*.jinja"


def read(folder: Path, config: dict[str, Any], choice: str = "", template: str = "") -> ChatFiles:
    """`choice` is --chat_template. Failing that, `template` comes before the folder's own."""
    if not (folder / "tokenizer.json").exists():
        raise UserError(f"{folder} has no tokenizer.json; save its tokenizer with transformers")
    settings = read_json(folder / "special_tokens_map.json")
    settings |= read_json(folder / "tokenizer_config.json")
    named = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    tokenizer = _tokenizer(folder, settings, list(named.values()))
    if choice == "none":
        template = _raw_template(tokenizer)
    elif choice:
        if not (path := Path(choice).expanduser()).is_file():
            raise UserError(f"--chat_template {choice} is not a file; give a Jinja file, or none")
        template = path.read_text(encoding="utf-8-sig")
    if not (template := template or own_template(folder)):
        raise UserError(
            f"{folder} has no chat template. For a base model add --chat_template none, or else "
            "give --chat_template FILE"
        )
    # Any of three files may name end tokens. Sampling defaults beside them are ignored.
    ends = {tokenizer.token_to_id(named.get("eos_token", ""))}
    for each in (config, read_json(folder / "generation_config.json")):
        ids = each.get("eos_token_id")
        ends.update(ids if isinstance(ids, list) else [ids])
    files = ChatFiles(tokenizer.to_str(), template, named, [])
    ends.add(Chat(files, thinking=False).end_of_turn())
    if not (end_tokens := sorted(end for end in ends if end is not None)):
        raise UserError(f"{folder} names no end token; set eos_token_id in its config.json")
    return dataclasses.replace(files, end_tokens=end_tokens)


def own_template(folder: Path) -> str:
    """If the folder has one for tools, the two are joined into one that chooses."""
    settings = read_json(folder / "chat_template.json")
    settings |= read_json(folder / "tokenizer_config.json")
    found = settings.get("chat_template") or ""
    named = {"default": found}
    if isinstance(found, list):
        named = {each["name"]: each["template"] for each in found}
    files = {path.stem: path for path in folder.glob(TEMPLATES)}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    named = {name: path.read_text(encoding="utf-8") for name, path in files.items()} or named
    if "tool_use" not in named or "default" not in named:
        return named.get("default", "")
    tools, usual = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools +%}" + tools + "{%+ else +%}" + usual + "{%+ endif %}"


def _tokenizer(folder: Path, settings: dict[str, Any], special: list[str]) -> Tokenizer:
    """tokenizer_config.json may add tokens that tokenizer.json lacks."""
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # it raises nothing narrower
        raise UserError(f"cannot read {folder}/tokenizer.json ({error}); restore it") from None
    described = settings.get("added_tokens_decoder", {})
    options = "single_word", "lstrip", "rstrip", "normalized", "special"
    for token in (described[number] for number in sorted(described, key=int)):
        given = {name: token[name] for name in options if name in token}
        tokenizer.add_tokens([AddedToken(token["content"], **given)])
    for more in (settings.get(f"{kind}_special_tokens") for kind in ("additional", "extra")):
        special += more.values() if isinstance(more, dict) else more or []
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([x for x in special if isinstance(x, str) and x not in known])
    return tokenizer


def _raw_template(tokenizer: Tokenizer) -> str:
    """The text alone, after whatever the tokenizer puts first, unless the text has that already."""
    encoded = tokenizer.encode("a")
    first = "".join(encoded.tokens[: encoded.special_tokens_mask.index(0)])
    condition = f"not messages[0].content.startswith({first!r})"
    start = "{% if " + condition + " %}{{ " + repr(first) + " }}{% endif %}"
    return RAW + start + "{{ messages | map(attribute='content') | join('\\n\\n') }}"
