import pytest

from swin_dense.utils.download import redact_url


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://host/a.pth?token=SECRET&x=1#SECRET", "https://host/a.pth"),
        ("HTTP://user:SE@CRET@host:80/a@b.pth#SECRET", "HTTP://host:80/a@b.pth"),
        ("s3://key:SE'CRET@bucket/a.pth?sig=SE'CRET", "s3://bucket/a.pth"),
        ("http://host?next=http://other/SECRET@x", "http://host"),
        ("load_from = 'http://h/a?t=SECRET'\nx = 1", "load_from = 'http://h/a'\nx = 1"),
        ('["http://h/a?t=SECRET","http://u:SECRET@h/b"]', '["http://h/a","http://h/b"]'),
        ("Cannot read http://h/a?t=SECRET: 404. Why?", "Cannot read http://h/a: 404. Why?"),
        ("http://h/my model.pth?t=SECRET", "http://h/my model.pth"),
        ("http://user:SE/CR#ET@h/a", "http://h/a"),
        ("http://h:80/a@b is down. Retry?", "http://h:80/a@b is down. Retry?"),
        ("runs/a?b#c@d.pth", "runs/a?b#c@d.pth"),
    ],
)
def test_redact_url_removes_only_credentials(text, expected):
    assert redact_url(text) == expected
