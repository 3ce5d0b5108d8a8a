find_library(CMOCKA_LIBRARY cmocka REQUIRED)
find_path(CMOCKA_INCLUDE_DIR cmocka.h REQUIRED)

# These visit every element, and take far longer than the library does. So they compile as one file,
# and without the sanitizers, which still check every byte that the library touches.
set(oracle compare matrix oracle_numbers oracle_scaling product product_check random)
list(TRANSFORM oracle REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/support/\\0.c")
add_library(conformance_oracle OBJECT ${oracle})
set_target_properties(conformance_oracle PROPERTIES UNITY_BUILD ${FP8RT_UNITY_BUILD})
target_compile_options(conformance_oracle PRIVATE -O3 -fopenmp-simd -fno-sanitize=address,undefined)
target_compile_features(conformance_oracle PUBLIC c_std_11)
# The oracle rounds every product, as the contract does.
target_compile_options(conformance_oracle PUBLIC -ffp-contract=off)
target_include_directories(conformance_oracle PUBLIC ${CMOCKA_INCLUDE_DIR})
target_link_libraries(conformance_oracle PUBLIC fp8rt::fp8rt ${CMOCKA_LIBRARY} Threads::Threads m
                                                ${CMAKE_DL_LIBS})

file(GLOB sources CONFIGURE_DEPENDS *.c support/*.c)
list(REMOVE_ITEM sources ${oracle})
add_executable(fp8rt_conformance ${sources})
target_link_libraries(fp8rt_conformance PRIVATE conformance_oracle)

function(add_conformance_run name environment)
  add_test(NAME conformance_${name} COMMAND fp8rt_conformance ${ARGN})
  set_tests_properties(conformance_${name} PROPERTIES
    LABELS conformance
    ENVIRONMENT "${environment}"
    SKIP_RETURN_CODE 77)
endfunction()

add_conformance_run(cpu FP8RT_DEVICE=cpu)
if(EXISTS /dev/kfd AND NOT EXISTS /dev/nvidiactl)
  add_conformance_run(gpu FP8RT_DEVICE=hip)
else()
  add_conformance_run(gpu FP8RT_DEVICE=cuda)
endif()

# The run above takes the best instruction set there is. The lesser ones leave out the slowest groups,
# which are about offsets, a GPU's choices, and steps that the other groups test one by one.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  foreach(isa avx2 baseline)
    add_conformance_run(cpu_${isa} "FP8RT_DEVICE=cpu;FP8RT_CPU_ISA=${isa}" -large -tuning -layer
                        -norm -activation -grouped_* -stack* -experts)
  endforeach()
endif()
