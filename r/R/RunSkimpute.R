RunSkimpute <- function(object, assay = NULL, name = "imputed", method = NULL, batch.key = "auto",
                        seed = 0, options = character(),
                        command = Sys.getenv("SKIMPUTE_COMMAND", "skimpute"), verbose = TRUE) {
  if (!grepl("^[[:alpha:]][[:alnum:]._]*$", name) || make.names(name) != name) {
    stop("name = '", name, "' is not valid: Seurat would change it. Use letters, digits, '.' and '_'.")
  }
  arguments <- c(
    "--seed", format(seed, scientific = FALSE),
    rbind("--batch-key", if (is.null(batch.key)) "none" else batch.key),
    if (!is.null(method)) c("--method", method),
    options
  )
  input <- get_input(object, assay)
  calls_name <- paste0(name, ".detected")
  for (target in c(name, calls_name)) {
    # Only an earlier result may be replaced.
    if (target == input$assay || (target %in% input$assays && !target %in% input$results)) {
      stop("The assay '", target, "' exists and would be lost. Choose another name.", call. = FALSE)
    }
  }
  result <- denoise_counts(input, command, arguments, verbose)
  update <- if (inherits(object, "Seurat")) update_seurat else update_experiment
  update(object, input, result, name, calls_name)
}

update_seurat <- function(object, input, result, name, calls_name) {
  reduction <- paste0("X_", name)
  object@reductions[[reduction]] <- NULL
  assays <- stats::setNames(list(result$values, result$calls), c(name, calls_name))
  for (target in names(assays)) {
    object@assays[[target]] <- NULL
    if (is.null(assays[[target]])) next
    # Seurat 5 warns of any assay without counts.
    withCallingHandlers(
      object[[target]] <- SeuratObject::CreateAssayObject(data = assays[[target]]),
      warning = function(condition) {
        if (grepl("Layer counts", conditionMessage(condition))) invokeRestart("muffleWarning")
      }
    )
  }
  if (!is.null(result$embedding)) {
    key <- paste0("X", gsub("[^[:alnum:]]", "", name), "_")
    colnames(result$embedding) <- paste0(key, seq_len(ncol(result$embedding)))
    object[[reduction]] <- SeuratObject::CreateDimReducObject(
      result$embedding, key = key, assay = input$assay,
      stdev = unname(apply(result$embedding, 2, stats::sd))
    )
  }
  object@misc$skimpute <- union(input$results, names(Filter(Negate(is.null), assays)))
  object
}

update_experiment <- function(object, input, result, name, calls_name) {
  SummarizedExperiment::assay(object, name) <- result$values
  SummarizedExperiment::assay(object, calls_name) <- result$calls
  SingleCellExperiment::reducedDim(object, paste0("X_", name)) <- result$embedding
  object@metadata$skimpute <- union(input$results, c(name, if (!is.null(result$calls)) calls_name))
  object
}
