/* The bind interpreter. */
#include "internal.h"

static bool floor_divide(int64_t left, int64_t right, int64_t *result) {
    if (left == INT64_MIN && right == -1) return false;
    *result = right ? left / right - (left % right != 0 && (left < 0) != (right < 0)) : 0;
    return true;
}

static bool execute_instruction(int32_t opcode, int64_t left, int64_t right, int64_t *result) {
    switch (opcode) {
    case KRT_ADD: return !__builtin_add_overflow(left, right, result);
    case KRT_MULTIPLY: return !__builtin_mul_overflow(left, right, result);
    case KRT_FLOOR_DIVIDE: return floor_divide(left, right, result);
    case KRT_MINIMUM: *result = left < right ? left : right; return true;
    case KRT_MAXIMUM: *result = left > right ? left : right; return true;
    case KRT_REQUIRE_EQUAL: return left == right;
    case KRT_REQUIRE_UNEQUAL: return left != right;
    case KRT_REQUIRE_AT_LEAST: return left >= right;
    default: return false;
    }
}

int64_t krt_bind(const krt_instruction *instructions, int64_t count, int64_t *registers) {
    for (int64_t i = 0; i < count; i++) {
        krt_instruction step = instructions[i];
        if (!execute_instruction(step.opcode, registers[step.left], registers[step.right], &registers[step.result]))
            return i;
    }
    return count;
}
