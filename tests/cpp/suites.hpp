#pragma once

// Each runs one file's tests, from the root of the checkout, and returns how many failed.
int test_callbacks();
int test_calls();
int test_coverage();
int test_groups();
int test_norms();
int test_owners();
int test_vectors();
