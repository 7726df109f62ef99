testthat::test_check("skimpute")
