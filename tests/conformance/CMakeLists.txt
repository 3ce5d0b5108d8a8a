find_library(CMOCKA_LIBRARY cmocka REQUIRED)
find_path(CMOCKA_INCLUDE_DIR cmocka.h REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c support/*.c)
add_executable(fp8rt_conformance ${sources})
target_compile_features(fp8rt_conformance PRIVATE c_std_11)
# The oracle rounds every product, as the contract does.
target_compile_options(fp8rt_conformance PRIVATE -ffp-contract=off)
target_include_directories(fp8rt_conformance PRIVATE ${CMOCKA_INCLUDE_DIR})
target_link_libraries(fp8rt_conformance PRIVATE fp8rt::fp8rt ${CMOCKA_LIBRARY} Threads::Threads m
                                                ${CMAKE_DL_LIBS})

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
