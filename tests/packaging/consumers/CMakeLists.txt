cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES ${LANGUAGE})
set(CMAKE_CXX_STANDARD 20)

find_package(fp8rt 1.0 REQUIRED)

add_library(program OBJECT ${SOURCE})
target_link_libraries(program PRIVATE fp8rt::fp8rt)
foreach(library fp8rt fp8rt_static)
  add_executable(with_${library} $<TARGET_OBJECTS:program>)
  target_link_libraries(with_${library} PRIVATE fp8rt::${library})
endforeach()
