# XLA refuses handlers from headers newer than itself, so the library records where its own are from.
file(STRINGS ${FP8RT_JAXLIB_DIR}/version.py version_line REGEX "^_version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" jaxlib_version "${version_line}")
if(jaxlib_version VERSION_LESS 0.10.2)
  message(WARNING "Not building libfp8rt_xla: it needs jaxlib 0.10.2, not ${jaxlib_version}")
  return()
endif()

add_library(fp8rt_xla MODULE call.cpp devices.cpp handlers.cpp)
target_compile_features(fp8rt_xla PRIVATE cxx_std_20)
target_compile_definitions(fp8rt_xla PRIVATE FP8RT_JAXLIB_VERSION="${jaxlib_version}")
target_include_directories(fp8rt_xla SYSTEM PRIVATE ${FP8RT_JAXLIB_DIR}/include)
# Python loads libfp8rt first, and the loader then finds that copy by its soname.
target_link_libraries(fp8rt_xla PRIVATE fp8rt Threads::Threads)
target_link_options(fp8rt_xla PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
set_target_properties(fp8rt_xla PROPERTIES
  CXX_EXTENSIONS OFF
  UNITY_BUILD ${FP8RT_UNITY_BUILD}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  SKIP_BUILD_RPATH ON)

if(SKBUILD)
  add_dependencies(fp8rt_wheel fp8rt_xla)
  install(TARGETS fp8rt_xla DESTINATION fp8rt COMPONENT python)
endif()
