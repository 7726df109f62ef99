"""Reading files as users have them."""

import gzip
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from skimpute import impute, read
from skimpute.io.formats import _table, _table_layout
from tests.helpers import get_reference_path, make_small_adata, make_small_counts, to_array

CLEAN = "gene,cell1,cell2,cell3\nACTB,3,0,1\nNA,0,2,0\n1-Mar,0,0,7\nnan,1,0,0\nACTB,0,4,0\n"
GENES = ["ACTB", "NA", "1-Mar", "nan", "ACTB"]
VALUES = [[3, 0, 0, 1, 0], [0, 2, 0, 0, 4], [1, 0, 7, 0, 0]]


def read_text(directory, text, name="counts.csv", **options):
    data = text.encode() if isinstance(text, str) else text
    (directory / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return read(directory / name, **options)


@pytest.mark.slow
def test_every_reference_file():
    for name, expected in json.loads(
        get_reference_path("formats", "expected.json").read_text()
    ).items():
        path = get_reference_path("formats", name)
        if expected["total_counts"] is None:
            # X is scaled, and .raw holds logs from which the counts can be recovered.
            assert impute(read(path), copy=True).uns["imputed"]["layer"] == "raw"
            continue

        adata = read(path, genome=expected.get("genome"))
        actual = [*adata.shape, adata.X.sum(), adata.obs_names[0], adata.var_names[0]]
        keys = ["cells", "genes", "total_counts", "first_cell", "first_gene"]
        assert actual == [expected[key] for key in keys], name


def test_two_genomes_are_named():
    with pytest.raises(ValueError, match=r"another_genome, hg19_chr21.*--genome"):
        read(get_reference_path("formats", "cellranger_v2_two_genomes.h5"))


def test_antibodies_are_kept_apart_or_in_place():
    path = get_reference_path("formats", "cellranger_v3_antibody_mtx")
    assert read(path).obsm["Antibody Capture"].to_numpy().sum() == 80147 - 5610
    assert read(path, gex_only=False).X.sum() == 80147


def test_other_ways_to_point_at_a_cell_ranger_matrix(tmp_path):
    source = get_reference_path("formats", "cellranger_v3_mtx")
    nested = tmp_path / "run" / "outs" / "filtered_feature_bc_matrix"
    nested.mkdir(parents=True)
    for file in source.iterdir():
        shutil.copyfile(file, nested / file.name)
        (tmp_path / f"GSM1_{file.stem}").write_bytes(gzip.decompress(file.read_bytes()))
    for path in (
        source / "matrix.mtx.gz",
        tmp_path / "run",
        nested.parent,
        tmp_path / "GSM1_matrix.mtx",
    ):
        assert read(path).shape == (1107, 507)
    (tmp_path / "GSM1_barcodes.tsv").write_text("AAAC-1\n")
    with pytest.raises(ValueError, match="1,107 barcodes, but the list beside it has 1"):
        read(tmp_path)
    (tmp_path / "GSM1_barcodes.tsv").unlink()
    with pytest.raises(ValueError, match=r"no barcodes\.tsv.*--cells-in"):
        read(tmp_path)
    with pytest.warns(UserWarning, match="numbered from 0"):
        assert read(tmp_path, cells_in="columns").shape == (1107, 507)


def test_empty_droplets_are_left_out_and_reported(tmp_path):
    cells = make_small_counts()[0]
    droplets = sp.csr_matrix(np.random.default_rng(0).poisson(0.02, (3000, cells.shape[1])))
    scipy.io.mmwrite(tmp_path / "matrix.mtx", sp.vstack([droplets, cells]).T)
    (tmp_path / "barcodes.tsv").write_text("".join(f"b{i}\n" for i in range(3150)))
    (tmp_path / "genes.tsv").write_text("".join(f"id{j}\tNA\n" for j in range(cells.shape[1])))
    with pytest.warns(UserWarning, match="3,000 of its 3,150 barcodes look like empty droplets"):
        adata = read(tmp_path)
    assert (cells != adata.X).nnz == 0
    assert set(adata.var_names) == {"NA"}
    assert read(tmp_path, keep_droplets=True).n_obs == 3150


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", " ").removeprefix("gene "),
        CLEAN.replace(",", ", "),
        CLEAN.removeprefix("gene,"),
        CLEAN.removeprefix("gene"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
        "# made by a tool, v1\n\n" + CLEAN.replace("nan,", "\n,,,\n# note\nnan,") + "\n\n",
        "Table S1: counts\n" + CLEAN,
        "Table S1,,,\n,,,\n" + CLEAN,
        "#" + CLEAN,
        CLEAN.replace("gene", "gène").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",3,", ",3.0,").replace(",7", ",7e0"),
        CLEAN.replace(",", ";").replace(";3;", ";3,0;"),
    ],
)
@pytest.mark.parametrize("name", ["counts.csv", "counts.tsv.gz"])
def test_tables_as_people_save_them(tmp_path, text, name, caplog):
    adata = read_text(tmp_path, text, name)
    assert (list(adata.obs_names), list(adata.var_names)) == (["cell1", "cell2", "cell3"], GENES)
    assert to_array(adata.X).tolist() == VALUES
    assert "taking cells to be in columns" in caplog.text


@given(
    st.sampled_from(",;\t"), st.booleans(), st.integers(2, 9), st.integers(2, 9), st.integers(0, 99)
)
def test_what_pandas_writes_is_read_back(tmp_path_factory, separator, transposed, n, g, seed):
    values = np.random.default_rng(seed).poisson(1, (n, g)) * 25.25
    frame = pd.DataFrame(
        values, [f"s#{'ACGT' * 3}-{i}" for i in range(n)], [f"x{j}, y" for j in range(g)]
    )
    text = (frame.T if transposed else frame).to_csv(sep=separator)
    pd.testing.assert_frame_equal(
        read_text(tmp_path_factory.mktemp("t"), text).to_df(), frame, check_dtype=False
    )


@pytest.mark.slow
def test_table_longer_than_one_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(_table, "_CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(_table, "_HEAD_CHARACTERS", 5000)
    frame = make_small_adata().to_df()
    pd.testing.assert_frame_equal(read_text(tmp_path, frame.to_csv()).to_df(), frame)


def test_id_and_symbol_columns_are_annotation(tmp_path):
    adata = read_text(tmp_path, "id,symbol,Length,a,b\n007,ACTB,1500,1,0\n2597,GAPDH,900,0,2\n")
    assert (list(adata.var_names), list(adata.obs_names)) == (["007", "2597"], ["a", "b"])
    assert adata.var.to_dict("list") == {"symbol": ["ACTB", "GAPDH"], "Length": ["1500", "900"]}


def test_gene_is_not_taken_for_annotation(tmp_path):
    adata = read_text(tmp_path, "barcode,ACTB,IDS,cluster\nc1,1,0,3\nc2,0,2,4\n")
    assert (list(adata.var_names), list(adata.obs)) == (["ACTB", "IDS"], ["cluster"])


def test_unsettled_orientation_is_asked_for(tmp_path):
    text = ",0,1\nx,1,0\ny,0,2\nz,3,0\n"
    with pytest.raises(ValueError, match="--cells-in"):
        read_text(tmp_path, text)
    assert read_text(tmp_path, text, cells_in="rows").shape == (3, 2)
    assert read_text(tmp_path, text, cells_in="columns").shape == (2, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table of counts"),
        (CLEAN.partition("\n")[2], "has no header"),
        (CLEAN.replace(",7", ",NA"), r"line 4, column 'cell3': 'NA' is not a count"),
        (CLEAN.replace(",2,", ",,"), r"line 3, column 'cell2': '' is not a count"),
        (CLEAN.replace(",7", ",-7"), "'-7' is not a count"),
        (CLEAN[:-5], "line 6 .*2 fields where 4 were expected"),
        (CLEAN.replace(",7", ',"1,234"'), "thousands separator"),
        (CLEAN.replace(",7", ",1.234"), "thousands separator"),
        (CLEAN + "Total,4,6,8\n", "is a total"),
        (CLEAN.encode("utf-16-le"), "not text"),
    ],
)
def test_invalid_tables_are_rejected_with_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, text)


@pytest.mark.parametrize(
    "name", ["cellranger_v3.h5", "geo_genes_by_cells.csv.gz", "old_format_pbmc68k_reduced.h5ad"]
)
def test_truncated_files(tmp_path, name):
    (tmp_path / name).write_bytes(get_reference_path("formats", name).read_bytes()[:50_000])
    with pytest.raises(ValueError, match="truncated"):
        read(tmp_path / name)


def test_sizes_past_the_limits_are_rejected(tmp_path, monkeypatch):
    header = "%%MatrixMarket matrix coordinate integer general\n"
    with pytest.raises(ValueError, match="the limits are"):
        read_text(tmp_path, header + "30000 2000000000 1\n1 1 1\n", "matrix.mtx")
    with pytest.raises(MemoryError, match="are streamed"):
        read_text(tmp_path, header + "30000 90000000 900000000000\n1 1 1\n", "matrix.mtx")
    monkeypatch.setattr(_table_layout, "MAX_TABLE_COLUMNS", 3)
    with pytest.raises(ValueError, match="over 3 columns"):
        read_text(tmp_path, CLEAN)


def test_anndata_files_with_counts_only_in_a_layer(tmp_path):
    adata = make_small_adata()
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    adata.write_h5ad(tmp_path / "a.h5ad")
    adata.write_zarr(tmp_path / "a.zarr")
    for name in ("a.h5ad", "a.zarr"):
        assert (read(tmp_path / name).layers["counts"] != adata.layers["counts"]).nnz == 0


def test_rows_and_columns_that_are_not_genes(tmp_path):
    adata = read_text(
        tmp_path, CLEAN + "__no_feature,90,80,70\nN_unmapped,5,5,5\npercent.mt,1.5,2,3\n"
    )
    assert to_array(adata.X).tolist() == VALUES
    assert list(adata.obsm["Summary"]) == ["__no_feature", "N_unmapped"]
    text = "cell,fov,UMAP_1,library_id,CD3|CD3E|AHS1|pAbO,ACTB,IDS,MAX\n"
    text += "cell1,3,-2.5,na,400,1,0,2\n#cell2,3,1.5,na,300,0,2,1\n"
    adata = read_text(tmp_path, text)
    assert (list(adata.obs_names), list(adata.var_names)) == (
        ["cell1", "#cell2"],
        ["ACTB", "IDS", "MAX"],
    )
    assert (list(adata.obs), list(adata.obsm)) == (
        ["fov", "UMAP_1", "library_id"],
        ["Antibody Capture"],
    )


@pytest.mark.parametrize(
    "columns",
    [["gene", "cell", "count"], ["barcode", "symbol", "umi_count"], ["Var1", "Var2", "value"]],
)
def test_long_table_is_pivoted(tmp_path, columns):
    frame = make_small_adata(20, 30).to_df()
    stacked = (
        (frame.T if columns[0] == "gene" else frame).stack().reset_index().set_axis(columns, axis=1)
    )
    text = stacked.to_csv(index=columns[0] == "Var1")
    pd.testing.assert_frame_equal(
        read_text(tmp_path, text).to_df(), frame, check_index_type=False, check_column_type=False
    )
    with pytest.raises(ValueError, match="twice"):
        read_text(tmp_path, text + text.splitlines()[-1])


def test_workbook_with_a_title_a_date_and_a_sheet_of_notes(tmp_path):
    import datetime

    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes only"])
    sheet = workbook.create_sheet("counts")
    names = ["ACTB", "NA", datetime.date(2020, 3, 1), "nan", "ACTB"]
    for row in [
        ["Table S1"],
        [],
        ["gene", "cell1", "cell2", "cell3"],
        *zip(names, *VALUES, strict=True),
    ]:
        sheet.append(row)
    workbook.save(tmp_path / "a.xlsx")
    adata = read(tmp_path / "a.xlsx")
    assert (list(adata.var_names), to_array(adata.X).tolist()) == (GENES, VALUES)
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="2 sheets"):
        read(tmp_path / "a.xlsx")


@settings(max_examples=300)
@given(
    st.sampled_from(["counts.csv", "matrix.mtx"]),
    st.lists(
        st.tuples(
            st.integers(0, 200), st.integers(0, 8), st.text(',;\t\n\r "#.-+e019x\0é', max_size=3)
        ),
        min_size=1,
        max_size=4,
    ),
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_mutated_text_is_read_as_counts_or_rejected_by_name(tmp_path_factory, name, edits):
    text = (
        CLEAN
        if name == "counts.csv"
        else "%%MatrixMarket matrix coordinate integer general\n"
        "3 4 4\n1 1 5\n2 3 10\n3 2 1\n3 4 2\n"
    )
    for start, length, replacement in edits:
        text = text[: start % len(text)] + replacement + text[start % len(text) + length :]
    try:
        adata = read_text(tmp_path_factory.mktemp("fuzz"), text, name, cells_in="columns")
    except (ValueError, MemoryError) as error:
        message = str(error)
    else:
        message = name
        assert np.isfinite(adata.X.data).all()
        assert (adata.X.data > 0).all()
    assert re.search(f"{name}|no counts|no Gene Expression", message)


@pytest.mark.slow
def test_every_misread_input(run, tmp_path):
    for name, expected in json.loads(
        get_reference_path("inputs", "expected.json").read_text()
    ).items():
        path, output = get_reference_path("inputs", name), tmp_path / f"{name}.h5ad"
        result = run("impute --quiet -o", output, path)
        assert (result.status, output.exists()) == (
            (1, False) if expected["outcome"] == "reject" else (0, True)
        ), name
        if expected["outcome"] == "reject":
            assert result.err.count("\n") == 1
            continue
        adata, imputed = read(path), read(output)
        assert adata.shape == (expected["cells"], expected["genes"]), name
        assert expected["a_cell"] in adata.obs_names
        assert expected["a_gene"] in adata.var_names
        assert imputed.var["imputed"].sum() == expected["genes"]
        if expected["outcome"] == "read":
            assert adata.X.sum() == expected["total_counts"], name
        else:
            assert imputed.layers["imputed"].sum() == pytest.approx(
                expected["total_counts"], rel=0.02
            )
