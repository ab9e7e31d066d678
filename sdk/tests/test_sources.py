import pytest

from surerun import Invalid, sources


def test_a_file_is_read_as_utf8_with_or_without_a_bom(tmp_path):
    path = tmp_path / "app.yaml"
    for encoding in ("utf-8", "utf-8-sig"):
        path.write_text("prompt: é", encoding)
        assert sources.load(path) == sources.load(str(path)) == ("prompt: é", str(path))


def test_definitions_given_as_text_are_not_taken_for_a_path():
    assert sources.load("kind: App\nprompt: Read app.yaml").text == "kind: App\nprompt: Read app.yaml"


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 2), ("utf-16", 1)])
def test_a_file_in_another_encoding_is_refused_with_the_place_and_the_remedy(tmp_path, encoding, line):
    path = tmp_path / "app.yaml"
    path.write_text("kind: App\nprompt: é.", encoding)
    with pytest.raises(Invalid, match=rf"app.yaml is not UTF-8 text: line {line} .* Save it as UTF-8"):
        sources.load(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(Invalid, match=r"Cannot read .*gone.yaml: No such file"):
        sources.load(tmp_path / "gone.yaml")
