from latentcache.phrases import shell_words, table
from tests.support import as_the_shell_reads


def test_the_shell_reads_words_as_they_were_given():
    words = ["C:\\my photos\\cache", "D:\\cache", "/tmp/it's", "a&b|c>d", 'SELECT "a b" FROM samples', "name=MODEL", ""]
    assert as_the_shell_reads(shell_words(*words)) == words


def test_a_table_is_as_wide_as_its_cells_or_as_it_is_told():
    rows = [("name", "n", "note"), ("a", "100", "")]
    assert table(rows, "<><") == ["name    n  note", "a     100"]
    assert table(rows[1:], "<><", (2, 5, 0)) == ["a     100"]
