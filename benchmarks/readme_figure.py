"""Draws docs/markers.png, the first figure of the README."""

from benchmarks.common import get_data_path
from skimpute import impute, plot, read

if __name__ == "__main__":
    adata = read(get_data_path("pbmc3k"))
    impute(adata)
    axes = plot.genes_on_embedding(adata, ["CD3D", "MS4A1", "CD14", "FCGR3A"])
    axes[0, 0].figure.savefig("docs/markers.png", dpi=100)
