from latentcache.phrases import table


def test_a_table_is_as_wide_as_its_cells_or_as_it_is_told():
    rows = [("name", "n", "note"), ("a", "100", "")]
    assert table(rows, "<><") == ["name    n  note", "a     100"]
    assert table(rows[1:], "<><", (2, 5, 0)) == ["a     100"]
