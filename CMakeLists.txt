cmake_minimum_required(VERSION 3.26)
project(bucketline LANGUAGES CXX)

option(BUCKETLINE_PYTHON "Build the Python extension modules" ON)
option(BUCKETLINE_TESTS "Build the native tests, and treat warnings as errors" OFF)
set(BUCKETLINE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Bucketline runs on Linux only")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A fused multiply-add rounds once where two instructions round twice, and ranks on different
# processors must get equal bits.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-ffp-contract=off>")
if(BUCKETLINE_TESTS)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()
if(BUCKETLINE_SANITIZE)
  add_compile_options(-fsanitize=${BUCKETLINE_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${BUCKETLINE_SANITIZE})
endif()

find_package(Threads REQUIRED)
if(BUCKETLINE_PYTHON)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
endif()

add_subdirectory(csrc)
if(BUCKETLINE_TESTS)
  add_subdirectory(tests/native)
endif()
