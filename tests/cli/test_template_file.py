import pytest

from arriero.cli.assembly import build_served_model
from arriero.cli.main import serve_options
from arriero.cli.template_file import MAX_BYTES, read_template
from arriero.errors import OptionError

TEXT = "{% for m in messages %}\n¡{{ m.content }}\n{% generation %}{% endgeneration %}{% endfor %}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "t").write_text(TEXT, encoding, newline=newline)
    assert read_template(tmp_path / "t") == TEXT


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        (b"", "holds no Jinja"),
        (b"a\r\n\r\n{% if %}", "Jinja error on line 3"),
        (b"\n{{ messages | nonsense }}", "line 2 .*nonsense"),
        (b"{{ a }}".ljust(MAX_BYTES + 1), "over 1 MiB"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        ("{{ a }}".encode("utf-16-le"), "save it as UTF-8"),
        (b'{\n  "chat_template": "{{ messages }}"\n}', "is JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_fails_before_the_model_is_looked_for(tmp_path, content, words):
    if content is not None:
        (tmp_path / "t").write_bytes(content)
    options = serve_options(str(tmp_path / "absent.gguf"), chat_template=tmp_path / "t")
    with pytest.raises(OptionError, match=f"^--chat-template names .*{words}"):
        build_served_model(options)


def test_a_folder_and_a_templates_text_are_refused(tmp_path):
    with pytest.raises(OptionError, match="Is a directory"):
        read_template(tmp_path)
    with pytest.raises(OptionError, match="give the file's path"):
        read_template(tmp_path / TEXT)
