# The kernel cache and the tuning store under faults. They use the jit suite's support and its
# stand-in compiler, so nothing is compiled.

add_library(store_support OBJECT file_calls.cpp cache_user.cpp)
set_target_properties(store_support PROPERTIES UNITY_BUILD ${FP8RT_UNITY_BUILD})
target_include_directories(store_support PUBLIC ../jit)
target_link_libraries(store_support PUBLIC jit_support rt)
foreach(function open openat pread write close fcntl fsync flock renameat mkdir fstat fstatat
                 chmod fchmod unlinkat fdopendir readdir)
  target_link_options(store_support INTERFACE "LINKER:--wrap=${function}")
endforeach()

foreach(suite crashes faults oddities)
  add_executable(store_${suite} test_${suite}.cpp)
  target_link_libraries(store_${suite} PRIVATE store_support)
  add_test(NAME store.${suite} COMMAND store_${suite})
  # Some faults would show as a hang.
  set_tests_properties(store.${suite} PROPERTIES LABELS store TIMEOUT 600)
endforeach()
