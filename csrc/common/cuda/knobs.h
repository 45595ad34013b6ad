#pragma once
#ifndef TW_HINT
#define TW_HINT ".L2::128B"
#endif
#ifndef TW_SB4_16
#define TW_SB4_16 1
#endif
#ifndef TW_SB4_32
#define TW_SB4_32 1
#endif
#ifndef TW_EB4_16
#define TW_EB4_16 1
#endif
#ifndef TW_EB4_32
#define TW_EB4_32 1
#endif
#ifndef TW_BLOCKS4
#define TW_BLOCKS4 2
#endif
