module fp8rt.invalid/fp8rt

go 1.24
