# The tsImpute paper's evaluation: cluster each 10x-style folder named on the command line,
# and write the labels into it.
suppressMessages(library(Seurat))
for (folder in commandArgs(trailingOnly = TRUE)) {
  cells <- CreateSeuratObject(Read10X(folder))
  cells <- NormalizeData(cells, verbose = FALSE)
  cells <- FindVariableFeatures(cells, nfeatures = 2000, verbose = FALSE)
  cells <- ScaleData(cells, verbose = FALSE)
  cells <- RunPCA(cells, seed.use = 1, verbose = FALSE)
  cells <- FindNeighbors(cells, dims = 1:10, verbose = FALSE)
  cells <- FindClusters(cells, random.seed = 1, verbose = FALSE)
  writeLines(as.character(Idents(cells)), file.path(folder, "labels.txt"))
}
