"""Tables of texts, as people save them."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import column, run
from hypothesis import given, settings
from hypothesis import strategies as st
from media_cases import MOST_TOKENS, samples, untaught

from fastcl.data import DataError
from fastcl.data.any_file import read_paths
from fastcl.data.holding_out import folds_of
from fastcl.data.media.choice import medium_of
from fastcl.data.recordings import TableOptions
from fastcl.estimators import load

X, Y = samples("text")
AWKWARD = [
    'She said "no", twice',
    "one\n\ntwo; three",
    "#1 fan",
    "NA",
    "=1+1",
    "\u6211\u7684\u5361",
]


def read(name, **options):
    data = read_paths([Path(name)], TableOptions(medium="text", **options), is_training=True)
    return [data.items[start] for start in data.starts], data.labels, " ".join(data.notes)


def write(**columns):
    pd.DataFrame(columns).to_csv("t.csv", index=False)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.csv", lambda table, name: table.to_csv(name)),
        ("t.CSV", lambda table, name: table.to_csv(name, sep=";", encoding="utf-8-sig")),
        ("t.csv", lambda table, name: table.to_csv(name, quoting=1, lineterminator="\r\n")),
        ("t.txt", lambda table, name: table.to_csv(name, sep="\t", encoding="utf-16")),
        ("t.xlsx", lambda table, name: table.replace("=1+1", " =1+1").to_excel(name)),
        ("t.parquet", lambda table, name: table.to_parquet(name)),
    ],
)
def test_each_way_to_save_a_table_gives_its_texts(name, save):
    texts, labels = X + AWKWARD, Y + len(AWKWARD) * ["None"]
    save(pd.DataFrame({"Text": texts, "Label": labels}), name)
    assert medium_of([Path(name)], TableOptions()) == "text"
    assert read(name)[:2] == (texts, labels)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.text('ab ,;|\t"\n#\u00e9\u4e2d', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;|\t"),
)
def test_any_texts_come_back(texts, delimiter):
    with open("any.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [["text", "label"], *([t, "x"] for t in texts)]
        )
    assert read("any.csv")[0] == [text.strip() for text in texts]


@pytest.mark.parametrize("title", ["Tickets\n\n", "Tickets;;\nMade by;Ann;\n", "sep=;\n"])
def test_titles_may_stand_above_the_header(title):
    Path("t.csv").write_text(title + "id;body;label\n1;a, b;x\n2;c d;y\n3;e f;x\n")
    assert medium_of([Path("t.csv")], TableOptions()) == "text"
    assert read("t.csv")[:2] == (["a, b", "c d", "e f"], [*"xyx"])


def test_names_serve_only_a_file_with_no_header():
    for content in "my card,a\n", "Label,Text\na,my card\n":
        Path("t.csv").write_text(content)
        assert read("t.csv", names=["text", "label"])[:2] == (["my card"], ["a"])


def test_tabs_need_no_quoting_and_a_cell_may_be_long():
    Path("t.tsv").write_text(f'label\ttext\na\t"Help" me\nb\t5" screen\nb\t{10**6 * "x"}\n')
    assert read("t.tsv")[0] == ['"Help" me', '5" screen', 10**6 * "x"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('text,label\nfine,a\n"open,a\nmore,b\n', "line 3: has a quote that is not closed"),
        ("text,label\nwell, then,a\n", "line 2: has a value in column 3"),
        ("my card,a\nmy pin,a\nmy loan,a\n", "has no header"),
        ("Where is my card?,a\nmy pin,b\nmy loan,b\n", "else name the columns with --names"),
        ("text,team,city\nx,a,c\ny,a,c\n", "Name the classes' column with --label"),
        ("subject,body,label\nmy card,it is gone,a\n", "any of the columns subject, body"),
        ("text,label\n,a\n", "has nothing to learn"),
    ],
)
def test_a_doubtful_table_is_refused(content, cause):
    Path("t.csv").write_text(content)
    with pytest.raises(DataError, match=cause):
        read("t.csv")


def test_texts_beside_numbers_are_never_dropped_in_silence(encoders, capsys):
    write(message=X, amount=np.arange(24) % 7, label=Y)
    assert "'message', and numbers in 'amount'" in run(capsys, "learn m.pt t.csv", 1).err
    assert "not read: message" in run(capsys, "learn n.pt t.csv --method features").err
    command = f"learn m.pt t.csv --text message --encoder {encoders['text']}"
    assert "not read: amount" in run(capsys, command).err

    write(subject=X, label=Y)
    assert "has no column 'message'" in run(capsys, "predict m.pt t.csv", 1).err


def test_a_remark_or_a_date_does_not_make_a_log_a_table_of_texts():
    dates = pd.date_range("2026-09-01", periods=24, freq="s").strftime("%a %b %d %H:%M:%S %Y")
    write(
        when=dates,
        x=np.arange(24),
        state=12 * ["on the move", "at rest"],
        remark=[X[0], *23 * [""]],
    )
    assert medium_of([Path("t.csv")], TableOptions()) is None


def test_a_wordy_log_is_no_text():
    Path("log.txt").write_text("level,state\n" + 9 * "1,standing very still\n")
    assert medium_of([Path("log.txt")], TableOptions()) is None


def test_the_usual_export_needs_no_flag_and_the_model_keeps_its_columns(encoders, capsys):
    write(ticket_id=range(26), body=[*X, "", "loan"], category=[*Y, "cards", ""])
    err = run(capsys, f"learn m.pt t.csv --encoder {encoders['text']}").err
    for note in "column 'category'", "1 texts are empty", "1 texts have no label":
        assert note in err
    assert load("m.pt").class_count_.tolist() == [8, 8, 8]

    write(
        subject=3 * ["hello there"], body=[X[0], "", f"=1+{X[-1]}"], category=["cards", "", "trips"]
    )
    out, err = run(capsys, "predict m.pt t.csv")
    assert column(out, "label") == ["cards", "", "trips"]
    assert (column(out, "line"), column(out, "text")[2][:2]) == (["2", "3", "4"], "'=")
    assert "100.0% of 2 agree" in err


def test_a_table_that_has_grown_counts_no_row_twice(encoders, capsys):
    write(text=X[::2], label=Y[::2])
    run(capsys, f"learn m.pt t.csv --encoder {encoders['text']}")
    write(text=[*X[::2], X[0], X[1]], label=[*Y[::2], Y[0], Y[1]])
    run(capsys, "learn m.pt t.csv")
    assert load("m.pt").class_count_.tolist() == [6, 4, 4]


def test_copies_of_a_text_are_held_out_together():
    write(text=3 * X, label=3 * Y)
    data = read_paths([Path("t.csv")], TableOptions(medium="text"), is_training=True)
    splits = folds_of(data).splits
    assert len(splits) == 5
    assert all({*learned % 24}.isdisjoint(held % 24) for learned, held in splits)


def test_a_text_stays_text_on_the_page(encoders, capsys):
    write(text=[f"{X[0]} <b>", *X[1:]], label=["trips", *Y[1:]])
    run(capsys, f"evaluate t.csv --report page.html --encoder {encoders['text']}")
    assert f"{X[0]} &lt;b&gt;" in Path("page.html").read_text()


def test_standard_input_has_a_text_on_each_line(encoders, capsys, monkeypatch):
    untaught("text", encoders).fit(X, Y).save("m.pt")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{X[0]}\n\n{X[-1]}\n"))
    assert column(run(capsys, "predict m.pt -").out, "label") == ["cards", "", "trips"]


def test_what_the_encoder_cannot_read_draws_a_warning(encoders):
    classifier = untaught("text", encoders).fit(X, Y)
    longest = (MOST_TOKENS - 2) * "card "
    with pytest.warns(UserWarning, match=f"1 of 2 texts were cut after {MOST_TOKENS} tokens"):
        first, second = classifier.predict_proba([longest, longest + 10**6 * "loan "])
    np.testing.assert_allclose(first, second, atol=1e-6)
    with pytest.warns(UserWarning, match="multilingual encoder"):
        classifier.predict([AWKWARD[-1]])


def test_any_container_of_texts_will_do(encoders):
    classifier = untaught("text", encoders).fit(pd.Series(X, index=range(24, 0, -1)), Y)
    for container in np.array, tuple, pd.DataFrame:
        assert classifier.predict(container(X)).tolist() == Y
    assert classifier.predict(X[0] + "\ud83d").tolist() == Y[:1]
    with pytest.raises(ValueError, match="text 1 must be a string, got nan"):
        classifier.predict([X[0], np.nan])
