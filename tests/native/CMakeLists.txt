if(BUCKETLINE_SANITIZE MATCHES fuzzer-no-link)
  add_executable(parsers_fuzz parsers_fuzz.cpp)
  target_link_libraries(parsers_fuzz PRIVATE bucketline_host -fsanitize=fuzzer)
endif()

find_path(DOCTEST_INCLUDE_DIR doctest/doctest.h PATHS ${PROJECT_SOURCE_DIR}/build/doctest/usr/include
          NO_CMAKE_FIND_ROOT_PATH)
if(NOT DOCTEST_INCLUDE_DIR)
  message(STATUS "Leaving out the tests that need doctest; `make test` fetches it")
  return()
endif()
add_library(test_main STATIC main.cpp)
target_include_directories(test_main SYSTEM PUBLIC ${DOCTEST_INCLUDE_DIR})
target_compile_options(test_main PRIVATE -O0)

foreach(name judge kernels lossless parsers schedule stress)
  add_executable(${name}_test ${name}_test.cpp)
  target_link_libraries(${name}_test PRIVATE bucketline_host test_main)
endforeach()
target_sources(schedule_test PRIVATE hierarchy_test.cpp)
target_sources(judge_test PRIVATE auditor_test.cpp)
target_sources(parsers_test PRIVATE parsers_fuzz.cpp)

add_library(kernel_builds STATIC builds.cpp)
target_link_libraries(kernel_builds PUBLIC bucketline_kernels)
# It passes vectors wider than the registers, but only within the file.
target_compile_options(kernel_builds PRIVATE -Wno-psabi)
target_link_libraries(kernels_test PRIVATE kernel_builds)
target_link_libraries(lossless_test PRIVATE kernel_builds)
