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
        "bad config {'password': 'correct hunter2 battery'}",
        'bad body "{\\"client_secret\\": \\"hunter2\\"}"',
        "login failed, password: hunter2",
        "login failed with password 'hunter2'",
        "login me password hunter2!",
        "cannot use api_key = 'hunter2'",
        "Incorrect API key: hunter2",
        "cannot set env['WANDB_API_KEY'] = hunter2",
        "bad header Authorization: Token hunter2",
        "bad headers {'Authorization': 'Token hunter2'}",
        "bad header Authorization:  'Token hunter2'",
        "bad line password = r'correct hunter2'",
        "bad header Cookie: theme=dark; id=hunter2",
        "bad headers {'X-Api-Key': b'hunter2'}",
        "bad headers [(b'x-api-key', b'hunter2')]",
        "bad call get(url, auth=('me', 'hunter2'))",
        "500 for https://hooks.slack.com/services/T0/B0/hunter2",
        "404 for https://discord.com/api/webhooks/12/hunter2",
        "Max retries exceeded with url: /services/T0/B0/hunter2 (Caused by timeout)",
        "cannot reach postgres://me:p@hunter2@db/main",
        "cannot reach redis://:p/hunter2@db:6379",
        "Command 'curl -u me:hunter2 https://store' returned 7",
        "Command '['curl', '--user', 'me:hunter2']' returned 7",
        "Command 'docker login -u me -p hunter2' returned 1",
        "Invalid user hf_hunter2QhVnAbcdefghijKL",
        "Invalid value 'Zk3hunter2Qp9LmX4vT8aBcD1e'",
        "bad file -----BEGIN RSA PRIVATE KEY-----\nhunter2\nhunter2",
        "too long " + "word " * 392 + "https://me:hunter2hunter2hunter2hunter2@db",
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


@pytest.mark.parametrize(
    "text",
    [
        "Missing key(s) in state_dict: 'layer1.0.conv1.weight'",
        "No such file: '/cache/snapshots/0e9e39f249a16976918f6564b8830bc894c89659/config.json'",
        "'Qwen2VLForConditionalGeneration' object has no attribute 'lm_head'",
        "undefined symbol: _ZN3c104impl3cow11cow_deleterEPv",
        "Connection closed by peer [10.0.0.5]:29500, see https://pytorch.org/docs/stable",
        "CUDA out of memory. Tried to allocate 20.00 MiB",
        "Command 'python -u train.py --epochs 3' returned 1",
        "password authentication failed for user alice",
        "Trying to backward through the graph a second time, in the forward pass of block 3",
    ],
)
def test_an_ordinary_error_is_whole(text):
    assert redact(text) == text
