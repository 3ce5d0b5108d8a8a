file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(fp8rt_soak ${sources})
target_compile_features(fp8rt_soak PRIVATE c_std_11)
target_compile_options(fp8rt_soak PRIVATE -O0)
target_link_libraries(fp8rt_soak PRIVATE fp8rt::fp8rt Threads::Threads m ${CMAKE_DL_LIBS})

function(add_soak device)
  add_test(NAME soak.${device} COMMAND fp8rt_soak ${ARGN})
  # A deadlock should fail the test rather than stall the run.
  set_tests_properties(soak.${device} PROPERTIES
    ENVIRONMENT FP8RT_DEVICE=${device} SKIP_RETURN_CODE 77 TIMEOUT 900)
endfunction()

add_soak(cpu)
if(EXISTS /dev/kfd AND NOT EXISTS /dev/nvidiactl)
  add_soak(hip 8s)
else()
  add_soak(cuda 8s)
endif()
