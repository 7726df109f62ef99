# Runs a subcommand on the result of get_input, and returns read_output of the file that it writes.
run_on_input <- function(input, command, subcommand, output_name, arguments, read_output, verbose) {
  command <- path.expand(command)
  if (!nzchar(Sys.which(command))) {
    stop(
      "The command '", command, "' was not found. Install the Python package skimpute, and give ",
      "the path of its command as command = or in SKIMPUTE_COMMAND.", call. = FALSE
    )
  }
  directory <- tempfile("skimpute")
  dir.create(directory)
  on.exit(unlink(directory, recursive = TRUE))
  write_input(input$counts, input$metadata, directory)
  output <- file.path(directory, output_name)
  run_command(command, c(
    subcommand, file.path(directory, "matrix.mtx"), "--output", output, "--cells-in", "columns",
    "--keep-droplets", arguments
  ), verbose)
  read_output(output)
}

# Returns the genes x cells log values, and the denoiser's calls and cells x components embedding.
denoise_counts <- function(input, command, arguments, verbose) {
  arguments <- c("--key-added", "skimpute", "--extra-layers", "log1p,?detected", arguments)
  read_output <- function(path) read_result(path, input$counts)
  run_on_input(input, command, "impute", "result.h5ad", arguments, read_output, verbose)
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
read_result <- function(path, counts) {
  file <- hdf5r::H5File$new(path, "r")
  on.exit(file$close_all())
  if (!file[["layers"]]$exists("skimpute_log1p")) {
    stop("--genes is not supported; the new assay has all genes.", call. = FALSE)
  }
  read_layer <- function(name) {
    if (!file[["layers"]]$exists(name)) return(NULL)
    layer <- file[["layers"]][[name]]
    values <- if (inherits(layer, "H5Group")) {
      Matrix::sparseMatrix(
        i = layer[["indices"]]$read(), p = layer[["indptr"]]$read(),
        x = as.numeric(layer[["data"]]$read()), dims = dim(counts), index1 = FALSE
      )
    } else {
      layer$read(drop = FALSE)
    }
    dimnames(values) <- dimnames(counts)
    values
  }
  embedding <- NULL
  if (file[["obsm"]]$exists("X_skimpute")) {
    embedding <- t(file[["obsm/X_skimpute"]]$read(drop = FALSE))
    rownames(embedding) <- colnames(counts)
  }
  list(values = read_layer("skimpute_log1p"), calls = read_layer("skimpute_detected"), embedding = embedding)
}
