# Writes the files in tests/io/rds. Run it from the root with Seurat 5 and SingleCellExperiment.
counts <- Matrix::Matrix(matrix(0:47 %% 5, 6, dimnames = list(paste0("G", 1:6), paste0("cell", 1:8))), sparse = TRUE)
metadata <- data.frame(donor = factor(rep(c("a", "b"), 4)), age = c(NA, 2:8), row.names = colnames(counts))
save_fixture <- function(object, name) saveRDS(object, file.path("tests/io/rds", paste0(name, ".rds")))
save_fixture(counts, "sparse")
save_fixture(as.matrix(counts), "dense")
if (requireNamespace("SingleCellExperiment", quietly = TRUE)) {
  save_fixture(SingleCellExperiment::SingleCellExperiment(list(logcounts = log1p(counts), counts = counts), colData = metadata), "experiment")
}
object <- Seurat::NormalizeData(SeuratObject::CreateSeuratObject(counts, meta.data = metadata), verbose = FALSE)
version <- packageVersion("SeuratObject")$major
save_fixture(object, paste0("seurat", version))
if (version >= 5) {
  object[["RNA"]] <- split(object[["RNA"]], object$donor)
  save_fixture(object, "seurat5_split")
}
if (version >= 5) {
  library(SeuratObject)
  create_object <- function(assay = "RNA") CreateSeuratObject(counts, assay = assay, meta.data = metadata)
  object <- create_object()
  LayerData(object, "counts.raw") <- counts * 2
  object$donor <- addNA(object$donor)
  object@misc$callback <- base::mean
  save_fixture(object, "extra_layer")
  object <- create_object("GEX")
  object[["CITE"]] <- CreateAssay5Object(counts[1:2, ] * 9)
  DefaultAssay(object) <- "CITE"
  save_fixture(object, "active_antibodies")
  object <- Seurat::NormalizeData(create_object(), verbose = FALSE)
  object[["RNA"]] <- split(object[["RNA"]], object$donor)
  LayerData(object, "counts.b") <- NULL
  save_fixture(object, "sample_without_counts")
  save_fixture(as(counts, "TsparseMatrix"), "triplets")
  save_fixture(as.data.frame(as.matrix(counts)), "data_frame")
  save_fixture(list(first = counts, second = counts * 2), "list")
  save(counts, metadata, file = "tests/io/rds/workspace.rda", compress = "xz")
}
