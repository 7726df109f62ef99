FindDifferentialGenes <- function(object, column, test, reference, group.by = NULL,
                                  replicate = "auto", covariates = "auto", min.cells = 10,
                                  assay = NULL, command = Sys.getenv("SKIMPUTE_COMMAND", "skimpute"),
                                  verbose = TRUE) {
  arguments <- c(
    "--column", column, "--test", as.character(test), "--reference", as.character(reference),
    "--replicate", if (is.null(replicate)) "none" else replicate,
    rbind("--covariates", if (is.null(covariates)) "none" else covariates),
    "--min-cells", min.cells, if (!is.null(group.by)) c("--groupby", group.by)
  )
  read_table <- function(path) {
    table <- utils::read.csv(
      path, colClasses = c(group = "character", gene = "character"), na.strings = "", encoding = "UTF-8"
    )
    # The command marks text that a spreadsheet would take for a formula.
    table[1:2] <- lapply(table[1:2], function(text) sub("^'([-=+@])", "\\1", text))
    table
  }
  run_on_input(get_input(object, assay), command, "differential", "genes.csv", arguments, read_table, verbose)
}
