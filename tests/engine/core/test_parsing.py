import pytest
from hypothesis import given
from hypothesis import strategies as st

from fissure.engine import InputError, Setup
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.registry import create_attack
from fissure.engine.core.parsing import parse_assignments, parse_eps, parse_numbers, parse_size
from fissure.engine.threat.norms import round_eps

CONTEXT = AttackContext((3, 8, 8), 0.1, True, 10)


@given(st.integers(0, 254), st.sampled_from(["{}/255", " {} / 255 ", "{}.0/255."]))
def test_eps_fraction_and_decimal_parse_to_same_level(levels, form):
    assert round_eps(parse_eps(form.format(levels)), is_eight_bit=True) == levels / 255
    assert round_eps(parse_eps(f"{levels / 255:.7f}"), is_eight_bit=True) == levels / 255


@given(st.floats(1 / 255, 0.999))
def test_eps_is_rounded_down_to_integer_levels(eps):
    levels = round_eps(eps, is_eight_bit=True) * 255
    assert levels == pytest.approx(round(levels)) and -1e-3 < eps * 255 - levels < 1
    assert round_eps(eps, is_eight_bit=False) == eps


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8", "write 8/255"),
        ("-0.1", "from 0"),
        ("nan", "Give a number"),
        ("1/0", "Give a number"),
        ("0,03", "Give a number"),
        ("0.002", "under one grey level"),
    ],
)
def test_invalid_eps_raises_input_error_with_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        round_eps(parse_eps(text), is_eight_bit=True)


@given(st.text("0123456789/.,xe-+= ()infa٣²", max_size=12))
def test_arbitrary_text_parses_or_raises_input_error(text):
    checks = (
        lambda: 0 <= parse_eps(text) < 1,
        lambda: len(parse_size(text)) == 2,
        lambda: all(abs(number) < float("inf") for number in parse_numbers(text, "--mean")),
        lambda: len(parse_assignments([text])) == 1,
    )
    for check in checks:
        try:
            assert check()
        except InputError as error:
            assert str(error).startswith("--")


@given(
    st.lists(st.floats(-300, 300), min_size=1, max_size=3),
    st.sampled_from([",", ", ", " "]),
    st.sampled_from(["{}", "({})", "[{}]"]),
)
def test_number_lists_parse_with_any_separator_and_brackets(numbers, separator, brackets):
    assert parse_numbers(brackets.format(separator.join(map(repr, numbers))), "--mean") == tuple(numbers)


@given(st.integers(1, 8192), st.integers(1, 8192), st.sampled_from([",", "x", "X", ", "]))
def test_size_parses_as_height_and_width(height, width, separator):
    assert parse_size(f"{height}{separator}{width}") == (height, width)
    assert parse_size(str(height)) == (height, height)


def test_mean_above_one_implies_scale_255():
    assert Setup(mean=(123.7, 116.3, 103.5), std=(58.4, 57.1, 57.4)).preprocessing.scale == 255
    assert Setup(mean=(0.485, 0.456, 0.406)).preprocessing.scale == 1


@pytest.mark.parametrize(
    "values",
    [
        {"preprocess": "tf"},
        {"preprocess": "unit", "mean": 0.5},
        {"std": [0]},
        {"size": [0, 4]},
        {"size": "big"},
        {"crop_fraction": 2.5},
        {"colour": "red"},
    ],
    ids=str,
)
def test_invalid_setup_raises_input_error(values):
    with pytest.raises(InputError):
        Setup.from_values(values)


def test_attack_parameters_are_converted_to_field_types():
    attack = create_attack("square", CONTEXT, parse_assignments(["p-init=4/5", "rescale = False"]))
    assert attack.get_settings() == {"p_init": 0.8, "rescale": False}
    for parameters, expected_message in (
        ({"threshold": "1.5"}, "an integer"),
        ({"hopeless": "x"}, "image or batch"),
    ):
        with pytest.raises(InputError, match=expected_message):
            create_attack("energy", CONTEXT, parameters)
