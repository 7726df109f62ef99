# Returns the genes x cells log values, and the cells x components embedding if there is one.
denoise_counts <- function(counts, metadata, command, arguments, verbose) {
  if (!nzchar(Sys.which(command))) {
    stop(
      "The command '", command, "' was not found. Install the Python package skimpute, and give ",
      "the path of its command as command = or in SKIMPUTE_COMMAND.", call. = FALSE
    )
  }
  directory <- tempfile("skimpute")
  dir.create(directory)
  on.exit(unlink(directory, recursive = TRUE))
  write_input(counts, metadata, directory)
  output <- file.path(directory, "result.h5ad")
  run_command(command, c(
    "impute", file.path(directory, "matrix.mtx"), "--output", output, "--cells-in", "columns",
    "--keep-droplets", "--key-added", "skimpute", "--extra-layers", "log1p", arguments
  ), verbose)
  result <- read_result(output, dim(counts))
  dimnames(result$values) <- dimnames(counts)
  if (!is.null(result$embedding)) rownames(result$embedding) <- colnames(counts)
  result
}

write_input <- function(counts, metadata, directory) {
  sparse <- methods::as(methods::as(counts, "CsparseMatrix"), "generalMatrix")
  entries <- Matrix::summary(sparse)
  write_table <- function(columns, name, ...) {
    utils::write.table(
      columns, file.path(directory, name), row.names = FALSE, na = "", fileEncoding = "UTF-8", ...
    )
  }
  # Matrix::writeMM leaves out the values if all are 1.
  writeLines(
    c("%%MatrixMarket matrix coordinate real general", paste(nrow(sparse), ncol(sparse), nrow(entries))),
    file.path(directory, "matrix.mtx")
  )
  write_table(as.data.frame(entries), "matrix.mtx", col.names = FALSE, append = TRUE)
  clean_text <- function(values) gsub("[\t\r\n\"]", " ", as.character(values))
  get_names <- function(names, size) clean_text(if (is.null(names)) seq_len(size) else names)
  genes <- get_names(rownames(counts), nrow(counts))
  write_table(data.frame(id = genes, name = genes), "features.tsv", sep = "\t", quote = FALSE)
  columns <- Filter(function(column) is.atomic(column) && is.null(dim(column)), as.list(metadata))
  names(columns) <- clean_text(names(columns))
  cells <- c(
    list(barcode = get_names(colnames(counts), ncol(counts))),
    lapply(columns, clean_text)
  )
  write_table(data.frame(cells, check.names = FALSE), "barcodes.tsv", sep = "\t")
}

run_command <- function(command, arguments, verbose) {
  lines <- suppressWarnings(system2(command, shQuote(arguments), stdout = TRUE, stderr = TRUE))
  if (!is.null(attr(lines, "status"))) stop(utils::tail(lines, 1), call. = FALSE)
  for (line in lines) {
    if (startsWith(line, "Warning: ")) {
      warning(substring(line, 10), call. = FALSE)
    } else if (verbose && nzchar(line) && !grepl("^(Reading|Wrote) |\r", line)) {
      message(line)
    }
  }
}

# HDF5 stores rows first, so R sees each matrix transposed.
read_result <- function(path, shape) {
  file <- hdf5r::H5File$new(path, "r")
  on.exit(file$close_all())
  if (!file[["layers"]]$exists("skimpute_log1p")) {
    stop("--genes is not supported; the new assay has all genes.", call. = FALSE)
  }
  layer <- file[["layers/skimpute_log1p"]]
  values <- if (inherits(layer, "H5Group")) {
    Matrix::sparseMatrix(
      i = layer[["indices"]]$read(), p = layer[["indptr"]]$read(), x = layer[["data"]]$read(),
      dims = shape, index1 = FALSE
    )
  } else {
    layer$read(drop = FALSE)
  }
  has_embedding <- file[["obsm"]]$exists("X_skimpute")
  list(values = values, embedding = if (has_embedding) t(file[["obsm/X_skimpute"]]$read(drop = FALSE)))
}
