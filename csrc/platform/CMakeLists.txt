add_library(qlx_platform STATIC linux.cpp)
