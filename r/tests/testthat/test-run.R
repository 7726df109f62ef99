# `make test-r` names a directory with counts, and with the values that Python gives for them.
directory <- Sys.getenv("SKIMPUTE_R_DATA")
skip_if(directory == "", "SKIMPUTE_R_DATA is not set")
read_matrix <- function(name) as.matrix(read.csv(file.path(directory, name), row.names = 1, check.names = FALSE))
counts <- Matrix::Matrix(t(read_matrix("counts.csv")), sparse = TRUE)
expected <- t(read_matrix("expected.csv"))
calls <- t(read_matrix("calls.csv"))
metadata <- read.csv(file.path(directory, "metadata.csv"), row.names = 1)
create_seurat <- function() SeuratObject::CreateSeuratObject(counts, meta.data = metadata)
expect_pvalues <- function(object) {
  table <- FindDifferentialGenes(object, "condition", "stim", "ctrl", verbose = FALSE)
  genes <- read.csv(file.path(directory, "genes.csv"))
  expect_equal(table$pvalue[match(genes$gene, table$gene)], genes$pvalue, tolerance = 1e-6)
}

test_that("the p-values are Python's", expect_pvalues(create_seurat()))

test_that("every line of the manual runs", {
  skip_if_not_installed("harmony")
  lines <- readLines(Sys.getenv("SKIMPUTE_R_MANUAL"))
  fences <- grep("^```", lines)
  withr::local_dir(withr::local_tempdir())
  grDevices::pdf(NULL)
  pbmc <- create_seurat()
  saveRDS(pbmc, "pbmc.rds")
  for (index in seq(1, length(fences), 2)) {
    code <- lines[(fences[index] + 1):(fences[index + 1] - 1)]
    if (lines[fences[index]] == "```sh") {
      expect_equal(system(sub("^skimpute", shQuote(Sys.getenv("SKIMPUTE_COMMAND")), code)), 0)
    } else if (!any(startsWith(code, "install.packages"))) {
      expect_no_error(suppressWarnings(suppressMessages(
        source(exprs = parse(text = code), local = TRUE, print.eval = TRUE)
      )))
    }
  }
})

test_that("Seurat's workflow keeps its cells, and the values are Python's", {
  before <- create_seurat()
  after <- RunSkimpute(before, verbose = FALSE)
  expect_lt(max(abs(after[["imputed"]]@data - expected)), 1e-4)
  expect_equal(as.matrix(after[["imputed.detected"]]@data), calls)
  expect_identical(after[["RNA"]], before[["RNA"]])
  expect_identical(after@meta.data[names(before@meta.data)], before@meta.data)
  expect_identical(SeuratObject::DefaultAssay(after), "RNA")
  filter_cells <- function(object) {
    object[["percent.mt"]] <- Seurat::PercentageFeatureSet(object, pattern = "^MT-")
    colnames(subset(object, nFeature_RNA > 200 & nFeature_RNA < 2500 & percent.mt < 5))
  }
  expect_gt(length(filter_cells(before)), 100)
  expect_identical(filter_cells(after), filter_cells(before))
  dimensions <- seq_len(ncol(after[["X_imputed"]]))
  after <- Seurat::FindNeighbors(after, reduction = "X_imputed", dims = dimensions, verbose = FALSE)
  expect_gt(nlevels(Seurat::FindClusters(after, verbose = FALSE)$seurat_clusters), 1)
  expect_equal(nrow(Seurat::FetchData(after, paste0("imputed_", rownames(counts)[9]))), ncol(counts))
})

test_that("layers that are split by sample are joined, and a result can be replaced", {
  skip_if(packageVersion("SeuratObject") < "5", "layers need Seurat 5")
  object <- create_seurat()
  object[["RNA"]] <- split(object[["RNA"]], object$condition)
  object <- RunSkimpute(RunSkimpute(object, method = "cpari", verbose = FALSE), verbose = FALSE)
  expect_lt(max(abs(object[["imputed"]]@data - expected)), 1e-4)
  expect_length(SeuratObject::Layers(object[["RNA"]]), 2)
})

test_that("a SingleCellExperiment gets an assay and a reduction", {
  skip_if_not_installed("SingleCellExperiment")
  before <- SingleCellExperiment::SingleCellExperiment(list(counts = counts), colData = metadata)
  after <- RunSkimpute(before, verbose = FALSE)
  expect_lt(max(abs(SummarizedExperiment::assay(after, "imputed") - expected)), 1e-4)
  expect_equal(as.matrix(SummarizedExperiment::assay(after, "imputed.detected")), calls)
  expect_pvalues(before)
  expect_identical(SingleCellExperiment::counts(after), counts)
  expect_equal(nrow(SingleCellExperiment::reducedDim(after, "X_imputed")), ncol(counts))
})

test_that("errors name their cause", {
  expect_error(RunSkimpute(create_seurat(), name = "my result"), "Seurat would change it")
  expect_error(RunSkimpute(counts), "must be a Seurat object")
  expect_error(RunSkimpute(create_seurat(), name = "RNA"), "would be lost")
  expect_error(RunSkimpute(create_seurat(), batch.key = "lane; echo"), "'lane; echo' not found")
  expect_error(RunSkimpute(create_seurat(), command = "no-such-command"), "was not found")
})
