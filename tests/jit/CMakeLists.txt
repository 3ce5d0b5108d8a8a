# The compiler, the cache, the tuner and the CUDA driver layer. None of these tests needs a GPU, and
# all find NVRTC as the library does, usually through $FP8RT_NVRTC.

find_library(CMOCKA_LIBRARY cmocka REQUIRED)
find_path(CMOCKA_INCLUDE_DIR cmocka.h REQUIRED)

# The static library lets a test reach what the public header cannot, such as a changed source.
add_library(jit_internals INTERFACE)
target_include_directories(jit_internals INTERFACE
  $<TARGET_PROPERTY:fp8rt_objects,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_features(jit_internals INTERFACE cxx_std_20)
target_compile_options(jit_internals INTERFACE -O0)  # Their time is all NVRTC's.

add_executable(jit_client client.cpp)
target_link_libraries(jit_client PRIVATE jit_internals fp8rt_static ${CMAKE_DL_LIBS})

add_library(jit_support STATIC support.cpp sample.cpp tuning_support.cpp)
set_target_properties(jit_support PROPERTIES UNITY_BUILD ${FP8RT_UNITY_BUILD})
target_include_directories(jit_support SYSTEM PUBLIC ${CMOCKA_INCLUDE_DIR})
target_link_libraries(jit_support PUBLIC jit_internals fp8rt_static ${CMOCKA_LIBRARY}
                                         Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(jit_support PUBLIC
  CLIENT_PROGRAM="$<TARGET_FILE:jit_client>"
  FP8RT_LIBRARY="$<TARGET_FILE:fp8rt>")
add_dependencies(jit_support jit_client fp8rt)

function(add_jit_suites)
  foreach(suite ${ARGV})
    add_executable(jit_${suite} test_${suite}.cpp)
    target_link_libraries(jit_${suite} PRIVATE jit_support)
    add_test(NAME jit.${suite} COMMAND jit_${suite})
    set_tests_properties(jit.${suite} PROPERTIES LABELS jit)
  endforeach()
endfunction()

add_jit_suites(kernels cache records discovery heuristic mma_choice search winners)

if(FP8RT_OLDEST_NVRTC_DIR)
  add_jit_suites(oldest_nvrtc)
  set_tests_properties(jit.oldest_nvrtc PROPERTIES TIMEOUT 300
    ENVIRONMENT FP8RT_NVRTC=${FP8RT_OLDEST_NVRTC_DIR}/nvidia/cu13/lib/libnvrtc.so.13)
endif()

if(FP8RT_CUDA_INCLUDE_DIR)
  target_include_directories(jit_internals SYSTEM INTERFACE ${FP8RT_CUDA_INCLUDE_DIR})
  add_library(jit_fake_cuda MODULE fake_cuda.cpp)
  target_link_libraries(jit_fake_cuda PRIVATE jit_internals)
  target_link_options(jit_fake_cuda PRIVATE "LINKER:-soname,libcuda.so.1")

  add_jit_suites(declarations driver mma_kernels tuner)
  find_program(FP8RT_NVDISASM nvdisasm HINTS ${FP8RT_CUDA_INCLUDE_DIR}/../bin REQUIRED)
  target_compile_definitions(jit_mma_kernels PRIVATE NVDISASM_PROGRAM="${FP8RT_NVDISASM}")
  foreach(suite jit_driver jit_tuner)
    target_compile_definitions(${suite} PRIVATE FAKE_CUDA_LIBRARY="$<TARGET_FILE:jit_fake_cuda>")
    add_dependencies(${suite} jit_fake_cuda)
  endforeach()

  # Its own folder comes first, so that its intrinsics take the place of the GPU's.
  add_library(jit_host_kernels STATIC host_kernels/grid.cpp host_kernels/kernels.cpp)
  target_include_directories(jit_host_kernels PRIVATE host_kernels
                             ${PROJECT_SOURCE_DIR}/kernels_src)
  target_compile_features(jit_host_kernels PRIVATE cxx_std_20)
  target_compile_options(jit_host_kernels PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
  target_sources(jit_tuner PRIVATE played_gpu.cpp)
  target_link_libraries(jit_tuner PRIVATE jit_host_kernels)

  if(FP8RT_CUBLAS_INCLUDE_DIR)
    add_library(jit_fake_cublaslt MODULE fake_cublaslt.cpp)
    target_include_directories(jit_fake_cublaslt PRIVATE host_kernels)
    target_link_libraries(jit_fake_cublaslt PRIVATE jit_internals)
    target_link_options(jit_fake_cublaslt PRIVATE "LINKER:-soname,libcublasLt.so.13")
    add_jit_suites(cublaslt)
    target_sources(jit_host_kernels PRIVATE host_kernels/around_cublaslt.cpp)
    target_link_libraries(jit_cublaslt PRIVATE jit_host_kernels)
    target_compile_definitions(jit_cublaslt PRIVATE
      FAKE_CUDA_LIBRARY="$<TARGET_FILE:jit_fake_cuda>"
      FAKE_CUBLASLT_LIBRARY="$<TARGET_FILE:jit_fake_cublaslt>")
    add_dependencies(jit_cublaslt jit_fake_cuda jit_fake_cublaslt)
    foreach(target jit_cublaslt jit_fake_cublaslt)
      target_include_directories(${target} SYSTEM PRIVATE ${FP8RT_CUBLAS_INCLUDE_DIR})
    endforeach()
  endif()
else()
  message(WARNING "FP8RT_CUDA_INCLUDE_DIR is not set, so the tests against cuda.h are left out")
endif()
