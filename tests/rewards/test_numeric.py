import numpy as np
import pytest
from helpers import scripted

from tandem_rl.rewards import numeric_answer


@pytest.mark.parametrize(
    "reply, gold, score",
    [
        ("It costs $1,000.", 1000, 1),
        ("18.0", "18", 1),
        ("-3", "3", 0),
        ("−3", "–3", 1),
        ("–3", "3", 0),
        ("-$5", -5, 1),
        ("10-3", "3", 1),
        ("1,2,3", 3, 1),
        ("0.1 or .5", "1/2", 1),
        ("3/4", 0.75, 1),
        ("1/0", 0, 0),
        (r"\boxed{1} \boxed{\frac{1}{2}} in 3 steps", "0.5", 1),
        (r"\boxed{1{,}200} #### 5", "a 3 b\n#### 1,200", 1),
        (r"\boxed{} 5", 5, 0),
        (r"\boxed{17, 18}", 18, 0),
        (r"\boxed{\sqrt{3}}", 3, 0),
        (r"\boxed{1\frac{1}{2}}", 5.5, 0),
        (r"\boxed{3 + 4 = 7 \text{ cats}}", 7, 1),
        ("#### 7 after 3 tries", 7, 1),
        ("<think>4</think>no idea", 4, 0),
        ("<think>surely 4", 4, 0),
        ("<think>5</think>4", 4, 1),
        ("9^9^9^9^9 1e999999999", 1, 0),
        pytest.param("9" * 100000, 9, 0, id="endless"),
        ("12345678901234567891", "12345678901234567890", 0),
        ([{"role": "assistant", "content": "4"}, {"role": "tool", "content": "5"}], np.int64(4), 1),
        ("4", "four", None),
        (r"\boxed{34}", r"\frac34", 0),
        (r"\boxed{\frac{3}{4}}", r"\frac34", 1),
        (r"\boxed{5x}", 5, 0),
        (r"\boxed{5 xy}", 5, 0),
        (r"\boxed{5!}", 5, 0),
        (r"\boxed{1 1/2}", "11/2", 0),
        (r"\boxed{1 1/2}", 1.5, 1),
        ("She has 2 3/4.", "11/4", 1),
        (r"\boxed{4 2}", 42, 0),
        (r"\boxed{1 000}", 1000, 1),
        (r"\boxed{-\frac{2}{7}}", r"- \frac{2}{7}", 1),
        (r"\boxed{-\dfrac27}", "-(2/7)", 1),
        (r"\boxed{24 \text{ cm}^2}", 24, 1),
        ("The area is 24 m^2.", 24, 1),
        (r"\fbox{24} after 3 days", 24, 1),
        (r"\boxed {24} after 3 days", 24, 1),
        ("<answer>24</answer> in 3 steps", 24, 1),
        (r"\boxed{2\frac{1}{2}}", 2.5, 1),
        (r"\boxed{-2 \frac12}", -2.5, 1),
        ("#### Step 1\n#### Step 2\nShe has 24 pens.", 24, 1),
        ("#### Step 1\n#### Step 2\nShe has 24 pens.", 2, 0),
        ("#### 2. Add them\nShe has 24 pens.", 24, 1),
        ("答案是-6", -6, 1),
        ("答案是-6", 6, 0),
        (r"<answer>3\sqrt{2}</answer>", 2, 0),
        (r"#### 3\sqrt{2}", 3, 0),
        (r"It is $3\sqrt{2}$", 2, 0),
        ("So x >= 3", 3, 0),
        (r"\boxed{x=1 or x=3}", 3, 0),
        (r"\boxed{x=1, x=3}", 3, 0),
        (r"\boxed{x >= 3}", 3, 0),
        (r"\boxed{x != 3}", 3, 0),
        (r"\boxed{x \ne 3}", 3, 0),
        (r"\boxed{x = 1,000 = 1000}", 1000, 1),
        ("<answer>5 or 3</answer>", 3, 0),
        ("#### 3 or 5", 3, 0),
        ("#### 3 and 5", 3, 0),
        ("#### $18\n\nQuestion: what is 9 + 1?", 18, 1),
        ("#### Final answer\nIt is 18", 18, 1),
        ("The answer is B.", "B", 1),
        ("B) 12", "B", 1),
        ("A prime has two factors. The answer is **(B)**. A is even.", "B", 1),
        ("I think B", "(B)", 1),
        (r"\boxed{\text{B}}", "B", 1),
        ("B. Vitamin C", "B", 1),
        ("The answer is B or C.", "B", 0),
        ("A) 11\nB) 12", "A", 0),
        ("A or B", "B", 0),
        ("A cat", "A", 0),
        ("The answer is A because it is prime", "A", 1),
        ("Option A seems right", "A", 1),
        ("C\n\nThis answer is correct because 7 is prime.", "C", 1),
        ("The answer is C.\n\nA) 4 is even\nB) so is 6", "C", 1),
        ("The answer is B, 20°C", "B", 1),
        ("Answer: I think B", "B", 1),
        ("answer: b", "B", 1),
        ("答案是B", "B", 1),
        ("The answer is not B", "B", 0),
        ("The answer is A, B", "A", 0),
        ("A) no wait, C", "A", 0),
        ("A. B. C. D.", "A", 0),
        (r"x=\boxed{1} and x=\boxed{3}", 3, 0),
        (r"$\boxed{3}$ or $\boxed{5}$", 5, 0),
        (r"\boxed{5}, \boxed{5}", 5, 1),
        ("<answer>x=1\nx=3</answer>", 3, 0),
        (r"\boxed{x=1 \\ x=3}", 3, 0),
        (r"\boxed{x=1 \text{ OR } x=3}", 3, 0),
        ("#### 3 out of 4", 3, 0),
        ("#### 3 times", 3, 1),
        ("#### 5 no wait 7", 5, 0),
        (r"\boxed{5\text{ millions}}", 5, 0),
        (r"It is \boldsymbol{18}", 18, 1),
        ("It is __18__", 18, 1),
        ("The total is 18.\n####", 18, 1),
        ("#### 18 ####", 18, 1),
        ("<answer>`18`</answer>", 18, 1),
        ("[THINK]perhaps 4[/THINK]I cannot say.", 4, 0),
        ("1234.5", "１，２３４．５", 1),
    ],
)
def test_numeric_answer(reply, gold, score):
    assert numeric_answer(completions=[reply], answer=[gold], other=[0]) == [score]


NOT_TWO = r"""
x^2; 2x; 2 x; 2i; n + 2; \pm 2; [2, \infty); x + y = 2; 2!; |2|; \sqrt2; 2\pi; 2 pi; 2xy;
e^2; 2^n; \log 2; log 2; \sin 2; 2 million; 2万; a_2; x < 2; x \ge 2; (2, y); \{2\}; f(2); 2²;
2½; \frac{x}{2}; \frac{2}{n}; x/2; 2 \text{ or more}; 2\text{i}; 0.\overline{2}; y = 2x; 2-;
(2); more than 2; 2 m^4; √2"""


@pytest.mark.parametrize("gold", [gold.strip() for gold in NOT_TWO.split(";")])
def test_a_gold_that_is_not_a_plain_number_is_declined(gold):
    assert numeric_answer([r"\boxed{2}"], [gold]) == [None]


TWO = r"""
2.; $2$; \$2.00; 2\%; 2^\circ; 2 apples; 2 (apples); 2 m; 2cm; 2 km/h; 2\text{ cm}^2; x = 2;
2个; The answer is 2.; \boxed{2}; so #### 2; \(2\); \frac42; \textbf{2}; 2nd"""


@pytest.mark.parametrize("gold", [*(gold.strip() for gold in TWO.split(";")), ["2"], 2.0])
def test_a_gold_may_have_units_and_wrapping(gold):
    assert numeric_answer([r"\boxed{2}", "3"], [gold] * 2) == [1, 0]


@pytest.mark.parametrize(
    "gold", [r"2\pi", r"\{1, 2\}", r"x \le 3", "(1, 2]", r"\text{even}", "1024"]
)
def test_a_marker_does_not_change_the_grade(tiny, gold):
    forms = [rf"So \boxed{{{gold}}}", f"<answer>{gold}</answer>", f"Step 7.\n#### {gold}"]
    assert [e.reward for e in scripted(tiny, *([x] for x in forms), problem={"answer": gold})] == [
        1
    ] * 3


def test_a_formula_may_equal_a_plain_gold_but_a_hedge_does_not(tiny):
    replies = [r"\boxed{2^{10}}", r"#### 32 \times 32", r"\boxed{2^{11}}", r"\boxed{x != 1024}"]
    replies.append(r"\boxed{1020 4}")  # which math-verify would add up
    group = scripted(tiny, *([x] for x in replies), problem={"answer": 1024})
    assert [e.reward for e in group] == [1, 1, 0, 0, 0]


def test_the_math_task_gives_symbolic_golds_to_math_verify(tiny):
    replies = (
        [r"\boxed{3^{1/2}}"],
        [r"It is $\sqrt3$"],
        [r"\boxed{3}"],
        [r"<think>\boxed{\sqrt3}</think>?"],
    )
    group = scripted(tiny, *replies, problem={"answer": r"\sqrt{3}"})
    assert [e.reward for e in group] == [1, 1, 0, 0]
