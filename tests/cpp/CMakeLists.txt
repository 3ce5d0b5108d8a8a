find_library(CMOCKA_LIBRARY cmocka REQUIRED)
find_path(CMOCKA_INCLUDE_DIR cmocka.h REQUIRED)

add_library(cpp_tests OBJECT main.cpp test_callbacks.cpp test_calls.cpp test_coverage.cpp
                             test_groups.cpp test_norms.cpp test_owners.cpp test_vectors.cpp)
set_target_properties(cpp_tests PROPERTIES CXX_EXTENSIONS OFF UNITY_BUILD ${FP8RT_UNITY_BUILD})
target_compile_features(cpp_tests PRIVATE cxx_std_20)
# Unoptimized, each inline function is a symbol, which would clash with a namesake in libfp8rt.a.
target_compile_options(cpp_tests PRIVATE -O0 -Wconversion -Wmissing-field-initializers -pedantic)
target_include_directories(cpp_tests PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(cpp_tests SYSTEM PRIVATE ${CMOCKA_INCLUDE_DIR})
target_link_libraries(cpp_tests PUBLIC ${CMOCKA_LIBRARY})
# Only a GPU reports progress, so test_callbacks.cpp can play a search in place of this function.
target_link_options(cpp_tests INTERFACE LINKER:--wrap=fp8rt_plan_tune)

foreach(library fp8rt fp8rt_static)
  add_executable(cpp_${library})
  target_link_libraries(cpp_${library} PRIVATE cpp_tests fp8rt::${library})
  add_test(NAME cpp.${library} COMMAND cpp_${library} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/cpp example)
