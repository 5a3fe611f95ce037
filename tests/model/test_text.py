import pytest
from hypothesis import given
from hypothesis import strategies as st

from fencekernel.text.display import printable
from fencekernel.text.masking import MASK, mask, mask_argv

FILLER = "Zq7" * 12


@pytest.mark.parametrize(
    "text",
    [
        "password=SECRET",
        "DB_PASSWORD='SECRET two'",
        "aws_secret_access_key = SECRET",
        '{"api_key": "SECRET"}',
        "--token SECRET",
        "Authorization: Bearer SECRET",
        "https://sam:SECRET@example.com/",
        "curl -u sam:SECRET x",
        "https://example.com/?X-Amz-Signature=SECRET&a=1",
        "mysql -pSECRET",
        "sshpass -p SECRET ssh",
        "Cookie: a=SECRET",
        f"ghp_SECRET{FILLER}",
        f"sk-ant-SECRET{FILLER}",
        "AKIA" + "SECRET0123456789",
        f"eyJ{FILLER}.SECRET{FILLER}.x",
        "-----BEGIN OPENSSH PRIVATE KEY-----\nSECRET\n-----END OPENSSH PRIVATE KEY-----",
    ],
)
def test_a_secret_is_masked_once(text):
    assert "SECRET" not in mask(text).replace("_SECRET_", "")
    assert mask(mask(text)) == mask(text)


@pytest.mark.parametrize(
    "text",
    [
        "cat /etc/passwd",
        "/home/sam/.aws/credentials",
        "src/token.py",
        "task-a-long-name-of-a-branch-here",
        "TOKEN=$GH_TOKEN",
        "https://example.com:8080/a@b",
        "mkdir -p out",
        "if token == other",
        "sort --key=2",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert mask(text) == text


def test_an_argument_is_masked_for_the_option_before_it():
    assert mask_argv(["tool", "--password", "x y", "file"]) == ["tool", "--password", MASK, "file"]
    assert mask_argv(["/usr/bin/curl", "-u", "sam:x"]) == ["/usr/bin/curl", "-u", f"sam:{MASK}"]
    assert mask_argv(["docker", "-u", "1:1", "--token", "--help"]) == [
        "docker",
        "-u",
        "1:1",
        "--token",
        "--help",
    ]


@given(st.text())
def test_printable_text_has_nothing_that_a_terminal_acts_on(text):
    assert printable(text).isprintable()


def test_escapes_and_direction_marks_are_spelled_out_and_letters_kept():
    assert printable("é\x1b[2J\u202e\n") == "é\\x1b[2J\\u202e\\n"
