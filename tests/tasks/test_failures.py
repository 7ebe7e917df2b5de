from contextvars import copy_context

import pytest

from weightprint.tasks.failures import IS_COMMAND, for_the_form


@pytest.mark.parametrize(
    ("advice", "expected"),
    [
        ("Pass --allow-nonfinite.", "Pass index-model's parameter `allow_nonfinite`."),
        ("Give its parent with --base.", "Give its parent with the parameter `base`."),
        (
            "Give a copy of it: weightprint index /my lora --base MODEL",
            "Give a copy of it: run index-model on /my lora with the parameter `base`",
        ),
        ("Set HF_TOKEN.", "Set HF_TOKEN (or the credentials block's `hub_token`)."),
        ("See: weightprint list --all-versions", "See: weightprint list --all-versions"),
        ("/cache/models--base--name is gone", "/cache/models--base--name is gone"),
    ],
)
def test_advice_names_the_form_but_not_for_the_command(advice, expected):
    assert for_the_form(advice) == for_the_form(expected) == expected
    (command := copy_context()).run(IS_COMMAND.set, True)
    assert command.run(for_the_form, advice) == advice
