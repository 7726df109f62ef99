RunSkimpute <- function(object, assay = NULL, name = "imputed", method = NULL, batch.key = "auto",
                        seed = 0, options = character(),
                        command = Sys.getenv("SKIMPUTE_COMMAND", "skimpute"), verbose = TRUE) {
  arguments <- c(
    "--seed", format(seed, scientific = FALSE),
    rbind("--batch-key", if (is.null(batch.key)) "none" else batch.key),
    if (!is.null(method)) c("--method", method),
    options
  )
  denoise <- function(counts, metadata) {
    denoise_counts(counts, metadata, command, arguments, verbose)
  }
  if (inherits(object, "Seurat")) {
    update_seurat(object, assay, name, denoise)
  } else if (inherits(object, "SingleCellExperiment")) {
    update_experiment(object, if (is.null(assay)) "counts" else assay, name, denoise)
  } else {
    stop("object must be a Seurat object or a SingleCellExperiment, not ", class(object)[1], ".")
  }
}

# Only an earlier result may be replaced.
check_assay_names <- function(assay, name, available, is_result) {
  if (!assay %in% available) {
    stop("assay = '", assay, "' not found; the object has ", toString(available), ".", call. = FALSE)
  }
  if (name == assay || (name %in% available && !is_result)) {
    stop("The assay '", name, "' exists and would be lost. Choose another name.", call. = FALSE)
  }
}

update_seurat <- function(object, assay, name, denoise) {
  available <- names(object@assays)
  if (is.null(assay)) {
    assay <- if ("RNA" %in% available) "RNA" else SeuratObject::DefaultAssay(object)
  }
  check_assay_names(assay, name, available, name %in% object@misc$skimpute)
  source <- object[[assay]]
  counts <- if (inherits(source, "Assay5")) {
    SeuratObject::LayerData(SeuratObject::JoinLayers(source, layers = "counts"), layer = "counts")
  } else {
    source@counts
  }
  if (length(counts) == 0) stop("The assay '", assay, "' has no counts.", call. = FALSE)
  counts <- counts[, intersect(colnames(object), colnames(counts)), drop = FALSE]
  result <- denoise(counts, object@meta.data[colnames(counts), , drop = FALSE])
  reduction <- paste0("X_", name)
  object@reductions[[reduction]] <- NULL
  object@assays[[name]] <- NULL
  # Seurat 5 warns of any assay without counts.
  withCallingHandlers(
    object[[name]] <- SeuratObject::CreateAssayObject(data = result$values),
    warning = function(condition) {
      if (grepl("Layer counts", conditionMessage(condition))) invokeRestart("muffleWarning")
    }
  )
  if (!is.null(result$embedding)) {
    key <- paste0("X", gsub("[^[:alnum:]]", "", name), "_")
    colnames(result$embedding) <- paste0(key, seq_len(ncol(result$embedding)))
    object[[reduction]] <- SeuratObject::CreateDimReducObject(
      result$embedding, key = key, assay = assay
    )
  }
  object@misc$skimpute <- union(object@misc$skimpute, name)
  object
}

update_experiment <- function(object, assay, name, denoise) {
  available <- SummarizedExperiment::assayNames(object)
  check_assay_names(assay, name, available, name %in% object@metadata$skimpute)
  metadata <- as.data.frame(SummarizedExperiment::colData(object), optional = TRUE)
  result <- denoise(SummarizedExperiment::assay(object, assay), metadata)
  SummarizedExperiment::assay(object, name) <- result$values
  SingleCellExperiment::reducedDim(object, paste0("X_", name)) <- result$embedding
  object@metadata$skimpute <- union(object@metadata$skimpute, name)
  object
}
