cmake_minimum_required(VERSION 3.18)
project(classify C)

set(NET ${PROJECT_SOURCE_DIR}/../fashion_mnist/deploy.prototxt CACHE FILEPATH "The net")
set(WEIGHTS ${PROJECT_SOURCE_DIR}/../../build/fashion_mnist/net_iter_1000.caffemodel CACHE FILEPATH "Its weights")
set(MEAN 73 CACHE STRING "What is subtracted from each pixel")
set(SCALE 0.011 CACHE STRING "What then multiplies it")

find_program(CAFFEC caffec HINTS ${PROJECT_SOURCE_DIR}/../../.venv/bin REQUIRED)
find_package(Threads REQUIRED)
set(OBJECT net${CMAKE_C_OUTPUT_EXTENSION})
add_custom_command(
  OUTPUT ${OBJECT} net.h
  COMMAND ${CAFFEC} export ${NET} --weights ${WEIGHTS} -o ${OBJECT}
  DEPENDS ${NET} ${WEIGHTS}
  VERBATIM)

add_executable(classify classify.c net.h ${OBJECT})
target_include_directories(classify PRIVATE ${PROJECT_BINARY_DIR})
target_compile_definitions(classify PRIVATE MEAN=${MEAN} SCALE=${SCALE})
target_link_libraries(classify PRIVATE Threads::Threads $<$<BOOL:${UNIX}>:m>)
