# AMD's real compiler, runtime and headers, without a GPU. Each test_NAME.cpp is a suite.

if(NOT FP8RT_ROCM_DIR OR NOT FP8RT_LLVM_DIR OR NOT FP8RT_HIP_INCLUDE_DIR)
  message(WARNING "The tests in tests/amd need FP8RT_ROCM_DIR, FP8RT_LLVM_DIR and "
                  "FP8RT_HIP_INCLUDE_DIR, and are left out")
  return()
endif()

add_library(amd_support STATIC machine_code.cpp)
target_link_libraries(amd_support PUBLIC jit_support)
target_include_directories(amd_support SYSTEM PUBLIC ${FP8RT_HIP_INCLUDE_DIR})
target_compile_definitions(amd_support PUBLIC
  ROCM_FOLDER="${FP8RT_ROCM_DIR}"
  LLVM_FOLDER="${FP8RT_LLVM_DIR}")

file(GLOB suites CONFIGURE_DEPENDS test_*.cpp)
foreach(source ${suites})
  string(REGEX REPLACE ".*/test_(.*)\\.cpp" "\\1" suite ${source})
  add_executable(amd_${suite} ${source})
  target_link_libraries(amd_${suite} PRIVATE amd_support)
  if(NOT suite STREQUAL "kernels")
    add_test(NAME amd.${suite} COMMAND amd_${suite})
  endif()
endforeach()

# hiprtc compiles one kernel at a time in a process.
foreach(architecture gfx90a gfx942 gfx950 gfx1201)
  add_test(NAME amd.kernels_${architecture} COMMAND amd_kernels ${architecture})
endforeach()

# After the system's, so that only comgr's header is taken from among conda's.
target_compile_options(amd_declarations PRIVATE -idirafter ${FP8RT_ROCM_DIR}/include)
# The runtime brings a newer libstdc++ than the system may have, and a process holds only one.
target_link_options(amd_runtime PRIVATE -static-libstdc++)
