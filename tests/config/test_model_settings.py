import pytest

from tts_async.config.endpoint import Model


def make_model(**settings):
    return Model(endpoint="gpu", name="m", **settings)


def test_newer_settings_enter_identity_only_when_set():
    stored = {"name": "m", "max_tokens": None, "temperature": 1.0, "top_p": 1.0, "reasoning_effort": None}
    stored |= {"extra_body": {}, "dimensions": None}
    assert (
        make_model().get_identity() == make_model(neutral_sampling=False, system="").get_identity() == stored
    )
    newer = {"system": "Be exact.", "prompt_suffix": " /no_think", "logprobs": True, "omit": ["seed"]}
    assert make_model(**newer).get_identity() == stored | newer


def test_identity_ignores_credentials():
    first, second = (
        make_model(extra_body={"api_key": key, "top_k": 5}) for key in ("hunter-one", "hunter-two")
    )
    assert (
        first.get_identity()
        == second.get_identity()
        != make_model(extra_body={"api_key": "hunter-one"}).get_identity()
    )
    assert "hunter" not in str(first.get_identity())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"omit": ["max_tokens"]}, "Remove max_tokens"),
        ({"omit": ["sed"]}, "can be left out: seed"),
        ({"thinking_markers": ["<a>"]}, "an opening and a closing"),
        ({"extra_body": {"n": 4, "max_completion_tokens": 9999}}, "Remove max_completion_tokens, n"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        make_model(**settings)
