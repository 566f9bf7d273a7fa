import duckdb
import numpy as np
import pyarrow as pa
import pytest

from latentcache.cache.fields import sql, store, writing
from latentcache.errors import DamageError, UsageError
from tests import synthetic


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    """Odd samples have a score: half their number."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "PAGE_ROWS", 20)
        parts = [synthetic.Part(30), synthetic.Part(11, (16, 32))]
        fields = synthetic.write_cache(tmp_path_factory.mktemp("cache"), parts).fields
        assert len(fields.pages) > 1
    return fields


def selected(fields, expression, beside=()):
    return np.flatnonzero(np.unpackbits(sql.select(fields, expression, beside), bitorder="little")).tolist()


@pytest.mark.parametrize(
    ("expression", "is_true"),
    [
        ("score > 5", lambda n: n % 2 and n > 10),
        ("NOT (SCORE > 5)", lambda n: n % 2 and n < 10),
        ("score IS NULL AND height > width -- tall", lambda n: n % 2 == 0 and n >= 30),
        ("caption LIKE '%7' OR \"path\" IN ('2.png', 'a;b')", lambda n: n % 10 == 7 or n == 2),
        ("len([word FOR word IN string_split(caption, ' ') IF word = '4']) > 0", lambda n: n == 4),
        ("true", lambda n: True),
        ("score > NULL", lambda n: False),
        pytest.param(
            "NULL",
            lambda n: False,
            marks=pytest.mark.skipif(duckdb.__version__.startswith("1."), reason="DuckDB 1 takes it for an integer"),
        ),
    ],
)
def test_an_expression_selects_what_python_would(fields, expression, is_true):
    assert selected(fields, expression) == list(filter(is_true, range(41)))


def test_a_field_of_another_cache_is_null(fields, tmp_path):
    def describe(*arguments):
        return synthetic.description(*arguments) | {"metadata": {"tag": "cat"}}

    other = synthetic.write_cache(tmp_path, [synthetic.Part(3)], describe=describe).fields
    assert selected(fields, "tag LIKE 'c%' OR score = 0.5", [other]) == [1]
    assert selected(other, "tag LIKE 'c%' OR score = 0.5", [fields]) == [0, 1, 2]


def test_answers_keep_their_order_in_a_large_table():
    numbers = np.arange(400_000)
    table = pa.Table.from_batches(pa.table({"n": numbers}).to_batches(10_000))
    assert np.array_equal(sql.Condition("n % 7 = 3").mask(table), numbers % 7 == 3)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("scores > 5", "no field 'scores'. Did you mean 'score'"),
        ('path == "cat"', "no field 'cat'.*Text goes in 'single quotes'"),
        ("score >", "not valid SQL"),
        ("score", "gives DOUBLE, not true or false"),
        ("path > 3", "TRY_CAST"),
        ("score > avg(score)", "aggregates"),
        ("score > (SELECT 1)", "each sample alone"),
        ("row_number() OVER () < 5", "each sample alone"),
        ("random() < 0.1", "uses random"),
        ("year(current_date) > 2000", "uses current_date"),
        ("true; SELECT 1", "one expression"),
        ("true FROM samples", "not valid SQL"),
        ("true\0 AND false", "not text"),
        (" ", "takes an SQL expression"),
        (5, "takes an SQL expression"),
    ],
)
def test_a_wrong_expression_is_one_clear_line(fields, expression, message):
    with pytest.raises(UsageError, match=message) as caught:
        sql.select(fields, expression)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("SELECT count(*) AS n FROM samples", [(41,)]),
        ("SELECT width, max(score) FROM samples GROUP BY ALL ORDER BY 1;", [(16, 19.5), (32, 14.5)]),
        ("SELECT count(*) FROM samples a JOIN samples b USING (id)", [(41,)]),
        ("WITH best AS (FROM samples WHERE score > 19) SELECT path FROM best", [("39.png",)]),
        ("SELECT #4 FROM samples LIMIT 1", [("0.png",)]),
        ("SELECT len(json_keys(to_json(s))) FROM samples s LIMIT 1", [(10,)]),
        ("SELECT len(json_keys(to_json(samples))) FROM samples LIMIT 1", [(10,)]),
        ("SELECT count(*) FROM (DESCRIBE samples)", [(10,)]),
    ],
)
def test_a_query_sees_every_field_that_it_needs(fields, statement, expected):
    batches = sql.query(fields, statement).batches
    assert [tuple(row.values()) for batch in batches for row in batch.to_pylist()] == expected


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("SELECT * FROM read_text('{}/note.txt')", "only the table"),
        ("SELECT * FROM glob('{}/*')", "only the table"),
        ("COPY samples TO '{}/out.csv'", "one SELECT"),
        ("SELECT 1; SELECT 2", "one SELECT"),
        ("SET enable_external_access = true", "one SELECT"),
        ("", "one SELECT"),
        ("SELECT * FROM fields", "The one table is `samples`"),
        ("SELECT scor FROM samples", "Did you mean 'score'"),
    ],
)
def test_a_query_reaches_nothing_but_the_samples(fields, tmp_path, statement, message):
    (tmp_path / "note.txt").write_text("private")
    with pytest.raises(UsageError, match=message):
        sql.query(fields, statement.format(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["note.txt"]


def test_a_query_holds_only_a_few_pages_and_may_read_them_twice(fields, monkeypatch):
    monkeypatch.setattr(store, "_PIECE_ROWS", 10)
    monkeypatch.setattr(store.Fields, "table", None)
    statement = "SELECT count(*), sum(b.score) FROM samples a JOIN samples b USING (key) WHERE a.score > 5"
    [batch] = sql.query(fields, statement).batches
    assert list(batch.to_pylist()[0].values()) == [15, sum(range(11, 41, 2)) / 2]


def test_a_query_reports_damage_as_damage(tmp_path):
    fields = synthetic.write_cache(tmp_path, [synthetic.Part(3)]).fields
    fields.home.write(fields.pages[0].base.file.name, b"other bytes")
    with pytest.raises(DamageError):
        list(sql.query(fields, "SELECT path FROM samples").batches)
