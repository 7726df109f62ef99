# Returns the counts and the metadata of an object, and the names of its assays and earlier results.
get_input <- function(object, assay) {
  is_seurat <- inherits(object, "Seurat")
  if (!is_seurat && !inherits(object, "SingleCellExperiment")) {
    stop("object must be a Seurat object or a SingleCellExperiment, not ", class(object)[1], ".")
  }
  assays <- if (is_seurat) names(object@assays) else SummarizedExperiment::assayNames(object)
  if (is.null(assay)) assay <- if (is_seurat) select_assay(object) else "counts"
  if (!assay %in% assays) {
    stop("assay = '", assay, "' not found; the object has ", toString(assays), ".", call. = FALSE)
  }
  if (is_seurat) {
    counts <- get_seurat_counts(object, assay)
    metadata <- object@meta.data[colnames(counts), , drop = FALSE]
  } else {
    counts <- SummarizedExperiment::assay(object, assay)
    metadata <- as.data.frame(SummarizedExperiment::colData(object), optional = TRUE)
  }
  results <- if (is_seurat) object@misc$skimpute else object@metadata$skimpute
  list(counts = counts, metadata = metadata, assay = assay, assays = assays, results = results)
}

# The active assay may be SCT or hold antibodies, so only a single candidate is taken unnamed.
select_assay <- function(object) {
  if ("RNA" %in% names(object@assays)) return("RNA")
  is_corrected <- vapply(object@assays, inherits, TRUE, "SCTAssay")
  candidates <- setdiff(names(object@assays)[!is_corrected], object@misc$skimpute)
  if (length(candidates) != 1) {
    stop("Name the raw counts with assay =; the object has ", toString(names(object@assays)), ".",
         call. = FALSE)
  }
  candidates
}

get_seurat_counts <- function(object, assay) {
  source <- object[[assay]]
  if (inherits(source, "Assay5")) {
    layers <- grep("^counts($|\\.)", SeuratObject::Layers(source), value = TRUE)
    get_cells <- function(layer) SeuratObject::Cells(source, layer = layer)
    if ("counts" %in% layers && length(get_cells("counts")) == ncol(source)) layers <- "counts"
    cells <- unlist(lapply(layers, get_cells))
    if (anyDuplicated(cells) || length(cells) < ncol(source)) {
      stop("The layers ", toString(layers), " of the assay '", assay, "' do not divide its cells. ",
           "Keep one layer of counts for each cell.", call. = FALSE)
    }
    if (length(layers) > 1) {
      source <- SeuratObject::JoinLayers(source, layers = "counts")
      layers <- "counts"
    }
    counts <- SeuratObject::LayerData(source, layer = layers)
  } else {
    counts <- source@counts
  }
  if (length(counts) == 0) stop("The assay '", assay, "' has no counts.", call. = FALSE)
  counts[, intersect(colnames(object), colnames(counts)), drop = FALSE]
}
