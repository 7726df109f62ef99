\name{FindDifferentialGenes}
\alias{FindDifferentialGenes}
\title{Find the genes that differ between two conditions}
\description{
Runs \code{skimpute differential}, which tests the summed raw counts of replicates with PyDESeq2.
}
\usage{
FindDifferentialGenes(object, column, test, reference, group.by = NULL, replicate = "auto",
  covariates = "auto", min.cells = 10, assay = NULL,
  command = Sys.getenv("SKIMPUTE_COMMAND", "skimpute"), verbose = TRUE)
}
\arguments{
  \item{object}{A Seurat object (version 4 or 5) or a SingleCellExperiment.}
  \item{column, test, reference}{A column of the metadata, and the two values to compare.}
  \item{group.by}{A column such as the cell types. Each group is tested on its own.}
  \item{replicate}{The column of donors, \code{"auto"}, or \code{NULL} to test cells.}
  \item{covariates}{Columns to adjust for, \code{"auto"} or \code{NULL}.}
  \item{min.cells}{A sample with fewer cells in a group is left out there.}
  \item{assay, command, verbose}{As in \code{\link{RunSkimpute}}.}
}
\value{
A data frame with \code{group}, \code{gene}, \code{log2_fold_change}, \code{pvalue}, \code{qvalue},
\code{base_mean} and \code{standard_error}.
}
