/* Bind, against arithmetic in 128 bits. */
#include "check.h"

static bool expected(int32_t opcode, __int128 a, __int128 b, __int128 *result) {
    switch (opcode) {
    case KRT_ADD: *result = a + b; break;
    case KRT_MULTIPLY: *result = a * b; break;
    case KRT_FLOOR_DIVIDE: *result = b ? (a - (a % b + b) % b) / b : 0; break;
    case KRT_MINIMUM: *result = a < b ? a : b; break;
    case KRT_MAXIMUM: *result = a < b ? b : a; break;
    case KRT_REQUIRE_EQUAL: return a == b;
    case KRT_REQUIRE_UNEQUAL: return a != b;
    case KRT_REQUIRE_AT_LEAST: return a >= b;
    default: return false;
    }
    return *result == (int64_t)*result;
}

void test_bind(void) {
    const int64_t edges[] = {INT64_MIN, INT64_MIN + 1, -3037000500, -7, -2, -1, 0, 1, 2, 7, 3037000499, INT64_MAX};
    const int count = sizeof edges / sizeof *edges;
    for (int32_t opcode = 0; opcode <= KRT_REQUIRE_AT_LEAST + 1; opcode++) {
        for (int pair = 0; pair < count * count; pair++) {
            int64_t registers[] = {edges[pair / count], edges[pair % count], 99};
            __int128 result = 99;
            bool holds = expected(opcode, registers[0], registers[1], &result);
            CHECK(krt_bind(&(krt_instruction){opcode, 2, 0, 1}, 1, registers) == holds);
            CHECK(!holds || registers[2] == result);
        }
    }
}
