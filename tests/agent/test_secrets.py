"""What is taken out of an exception's text, and what stays."""

import pytest

from stallwatch._secrets import redact


@pytest.mark.parametrize(
    "text",
    [
        "Command '['login', '--api-key', 'hunter2hunter2']' returned 1",
        "Command 'login --hf_token hunter2hunter2' returned 1",
        "403 for https://store/data?X-Amz-Signature=hunter2hunter2&part=1",
        "cannot reach postgres://me:hunter2hunter2@db",
        "bad headers {'Authorization': 'Bearer hunter2hunter2'}",
        "bad config {'password': 'hunter2hunter2'}",
    ],
)
def test_a_quoted_secret_is_hidden(text):
    assert "hunter2" not in redact(text)
    assert redact(text)[:7] == text[:7]


def test_the_rest_stays(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--tokenizer", "bert-base", "--max-tokens", "512"])
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "disabled")
    text = "bert-base is disabled: got max_tokens=512 for /data/keys/train.bin"
    assert redact(text) == text
