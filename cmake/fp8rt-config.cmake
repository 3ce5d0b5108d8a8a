include("${CMAKE_CURRENT_LIST_DIR}/fp8rt-targets.cmake")
