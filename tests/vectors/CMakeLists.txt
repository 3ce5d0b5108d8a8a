find_library(CMOCKA_LIBRARY cmocka REQUIRED)
find_path(CMOCKA_INCLUDE_DIR cmocka.h REQUIRED)

add_executable(vectors_in_c vectors.c)
set_target_properties(vectors_in_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(vectors_in_c PRIVATE -O0)
target_include_directories(vectors_in_c SYSTEM PRIVATE ${CMOCKA_INCLUDE_DIR})
target_link_libraries(vectors_in_c PRIVATE fp8rt::fp8rt ${CMOCKA_LIBRARY})
add_test(NAME vectors_in_c COMMAND vectors_in_c WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/data)
