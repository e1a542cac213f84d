// Every loop that does not depend on a weight type, as one library. Later files use earlier ones.
#include "pool.c"
#include "tiles.c"
#include "products.c"
#include "rows.c"
#include "sublayer.c"
#include "attention.c"
#include "delta_rule.c"
