from bench import heads


def test_table_has_a_row_for_each_sample_count(monkeypatch, capsys):
    monkeypatch.setattr(heads, "VOCABULARY_SIZE", 50)
    monkeypatch.setattr(heads, "MAX_DISTINCT_SAMPLES", 40)
    heads.main(["60", "20"])
    _, _, *rows = capsys.readouterr().out.splitlines()
    assert [row.split("|")[1].strip() for row in rows] == ["20", "60"]
