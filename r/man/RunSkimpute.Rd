\name{RunSkimpute}
\alias{RunSkimpute}
\title{Denoise the counts of a Seurat object or a SingleCellExperiment}
\description{
Runs \code{skimpute impute} on the raw counts and the cells' metadata. The counts, the metadata and
the default assay are not changed. Compute p-values from the raw counts.
}
\usage{
RunSkimpute(object, assay = NULL, name = "imputed", method = NULL, batch.key = "auto",
  seed = 0, options = character(), command = Sys.getenv("SKIMPUTE_COMMAND", "skimpute"),
  verbose = TRUE)
}
\arguments{
  \item{object}{A Seurat object (version 4 or 5) or a SingleCellExperiment.}
  \item{assay}{The assay with the raw counts. By default \code{"RNA"} or else the only uncorrected assay of
    a Seurat object, and \code{"counts"} of a SingleCellExperiment.}
  \item{name}{The name of the new assay. The reduction is \code{"X_"} and this name.}
  \item{method}{\code{"stacking"}, \code{"tsimpute"} or \code{"cpari"}; by default the counts decide.}
  \item{batch.key}{Columns of the metadata with samples or conditions, \code{"auto"} or \code{NULL}.}
  \item{seed}{Fixes the result.}
  \item{options}{Further options of the command, such as \code{c("--model", "reference.skimpute")}.}
  \item{command}{The path of the \code{skimpute} command.}
  \item{verbose}{Whether to show the command's messages. Its warnings are always raised.}
}
\value{
The object with a new assay of \code{log1p} values per 10,000 (in Seurat, its \code{data}), and for
the denoiser a reduction with its embedding and the assay \code{imputed.detected}, which is 1 where
a cell expresses a gene.
}
\examples{
\dontrun{
pbmc <- RunSkimpute(SeuratObject::pbmc_small)
Seurat::FeaturePlot(pbmc, "imputed_CD3D")
}
}
