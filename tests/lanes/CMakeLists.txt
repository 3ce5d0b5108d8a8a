# The HIP back end in an emulator of AMD's GPUs. README.md describes it.

if(NOT FP8RT_LLVM_DIR OR NOT FP8RT_HIP_INCLUDE_DIR OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  message(WARNING "The tests in tests/lanes need x86-64, FP8RT_LLVM_DIR and FP8RT_HIP_INCLUDE_DIR, "
                  "and are left out")
  return()
endif()

# Laid out like an install of ROCm, under its libraries' names.
set(rocm ${CMAKE_CURRENT_BINARY_DIR}/rocm)
function(add_stand_in target name)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${target} SHARED ${sources})
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_definitions(${target} PRIVATE __HIP_PLATFORM_AMD__)
  # TSan cannot follow the model's switches of stack, and a real runtime is not instrumented either.
  target_compile_options(${target} PRIVATE -fno-sanitize=thread)
  target_include_directories(${target} SYSTEM PRIVATE ${FP8RT_HIP_INCLUDE_DIR})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} SOVERSION 7 LIBRARY_OUTPUT_DIRECTORY ${rocm}
    UNITY_BUILD ${FP8RT_UNITY_BUILD})
endfunction()

add_stand_in(lanes_runtime amdhip64 machine runtime)
target_compile_options(lanes_runtime PRIVATE -march=native -fopenmp-simd -fno-semantic-interposition)
file(GLOB calls runtime/*.cpp)
set_source_files_properties(${calls} PROPERTIES COMPILE_OPTIONS -O0)  # Time goes into machine/.
# Kernels get their arithmetic from these when the processor lacks an instruction.
target_link_libraries(lanes_runtime PRIVATE "-Wl,--no-as-needed" m gcc_s)

add_stand_in(lanes_compiler hiprtc compiler)
set(builtins ${CMAKE_CURRENT_SOURCE_DIR}/compiler/builtins.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${builtins} machine/interface.h)
file(MD5 ${builtins} of_builtins)
file(MD5 ${CMAKE_CURRENT_SOURCE_DIR}/machine/interface.h of_interface)
target_compile_options(lanes_compiler PRIVATE -O0)
target_compile_definitions(lanes_compiler PRIVATE
  BUILTINS="${builtins}"
  BUILTINS_CHECKSUM="${of_builtins}${of_interface}"
  CLANG="${FP8RT_LLVM_DIR}/bin/clang"
  LINKER="${CMAKE_LINKER}"
  RUNTIME="$<TARGET_FILE:lanes_runtime>")
file(MAKE_DIRECTORY ${rocm})
file(CREATE_LINK libhiprtc.so.7 ${rocm}/libamd_comgr.so SYMBOLIC)

file(GENERATE OUTPUT emulate CONTENT "#!/bin/sh
# emulate ARCHITECTURE COMMAND...: runs the command with an emulated GPU as its default device.
export FP8RT_LANES=$1 FP8RT_DEVICE=hip FP8RT_HIPRTC='${rocm}' FP8RT_TEST_SIZE=\${FP8RT_TEST_SIZE:-small}
export LD_LIBRARY_PATH='${rocm}'\${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export FP8RT_CACHE_DIR=\${FP8RT_CACHE_DIR:-'${CMAKE_CURRENT_BINARY_DIR}/cache'}
shift
exec \"$@\"
" FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE)

add_custom_target(lanes DEPENDS lanes_runtime lanes_compiler fp8rt_conformance)

foreach(suite driver faults layouts)
  add_executable(lanes_${suite} test_${suite}.cpp)
  target_link_libraries(lanes_${suite} PRIVATE jit_support "-Wl,--no-as-needed" lanes_runtime)
  target_compile_definitions(lanes_${suite} PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(lanes_${suite} SYSTEM PRIVATE ${FP8RT_HIP_INCLUDE_DIR})
  add_dependencies(lanes_${suite} lanes_compiler)
  add_test(NAME lanes.${suite} COMMAND lanes_${suite})
endforeach()

set(emulate ${CMAKE_CURRENT_BINARY_DIR}/emulate)
set(conformance $<TARGET_FILE:fp8rt_conformance>)

function(add_conformance_on architecture)
  add_test(NAME lanes.${architecture} COMMAND ${emulate} ${architecture} ${conformance} ${ARGN})
endfunction()

add_conformance_on(gfx942 -tuning)
# A search runs each candidate once to check it, and hundreds of times in graphs to time it.
add_test(NAME lanes.gfx942_tuning
         COMMAND env FP8RT_LANES_SKIP_REPLAYS=1 ${emulate} gfx942 ${conformance} tuning)
# Every kernel runs in waves of 32 too. The groups left out combine or repeat the same kernels.
add_conformance_on(gfx1201 -tuning -layer -layer_fp8_weight -graphs -streams -threads -plans -stale
                   -configs.mx_scales -layer_fp8_input -activation.any_* -activation.blocks_* -activation.over_*
                   -norm.any_* -norm.blocks_* -norm.long_* -experts.a_plan_*
                   -matmul_fp8_output.with_several_tiles_for_each_multiprocessor)
# Their waves are gfx942's. What differs is how they convert and multiply.
# Only gfx950 has the LDS to quantize all of an activation's gradients in tiles.
add_conformance_on(gfx950 codes matmul_numerics matmul_options matmul_mx configs.mx_scales
                   matmul_shapes.random_*
                   activation.several_tiles_each_way_under_every_scale
                   experts.every_recipe experts.whole_blocks_* experts.halves_*)
add_conformance_on(gfx90a codes matmul_numerics matmul_options
                   matmul_weight_only.every_code_is_widened_exactly)

# Another stream may change a scaler's state while a launch reads it. Here every other block takes a
# seeded scaler for unseeded, and the launch must still end.
add_test(NAME lanes.blocks_that_disagree_about_a_scaler_do_not_hang
         COMMAND env "FP8RT_LANES_MUTATION=portable/fragment_scales.cuh|scale_.needs_amax()|scale_.needs_amax() + blockIdx.x % 2 != 0"
                 FP8RT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache-disagreeing
                 ${emulate} gfx942 ${conformance} strategies.under_replay)

add_test(NAME lanes.gfx950_with_a_compiler_that_lacks_the_scaled_mfma
         COMMAND env "FP8RT_LANES_MUTATION=amd/mfma.cuh|__has_builtin|!__has_builtin"
                 FP8RT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache-unscaled
                 ${emulate} gfx950 ${conformance} matmul_mx.the_epilogue matmul_mx.tiny_*)

# Passes only if a test that passes above then finds wrong values. A mutation is no part of a cache's
# key, so each has a cache of its own.
function(add_mutation name architecture test mutation)
  string(MD5 cache "${mutation}")
  add_test(NAME lanes.catches_${name}
           COMMAND env "FP8RT_LANES_MUTATION=${mutation}"
                   FP8RT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache-${cache}
                   ${emulate} ${architecture} ${conformance} ${test})
  set_tests_properties(lanes.catches_${name} PROPERTIES PASS_REGULAR_EXPRESSION MISMATCH)
endfunction()

add_mutation(a_removed_barrier gfx942 matmul_shapes.many_tiles_with_tensor_scales
             "mma/sum.cuh|sync_block()|")
add_mutation(a_wrong_mfma_layout gfx942 matmul_shapes.random_with_tensor_scales
             "amd/mfma.cuh|lane / Side * 4|(lane / Side ^ 1) * 4")
add_mutation(a_wrong_wmma_layout gfx1201 matmul_shapes.random_with_tensor_scales
             "amd/wmma.cuh|lane / Side * 8 + index|index / 4 * 8 + lane / Side * 4 + index % 4")
add_mutation(codes_under_the_wrong_scale gfx950 matmul_mx.the_epilogue
             "amd/fragment.cuh|read * kLaneGroups + group|group * kReads + read")
add_mutation(a_read_of_the_scales_padding gfx950 matmul_mx.nan_in_the_padding_*
             "mma/feed.cuh|&& k <= last_k|")
add_mutation(half_a_wave gfx942 quantize.square_blocks
             "common/intrinsics_amd.cuh|lane < kWarpSize|lane < 32")
add_mutation(a_conversion_without_its_clamp gfx942 codes.every_bfloat16_value
             "common/intrinsics_amd.cuh|__builtin_amdgcn_fmed3f(low, -kLargest, kLargest)|low")
