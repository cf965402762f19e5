import numpy as np
import pytest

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
    ],
)
def test_numeric_answer(reply, gold, score):
    assert numeric_answer(completions=[reply], answer=[gold], other=[0]) == [score]
