#pragma once
#define TW_HINT ".L2::128B"
#ifndef TW_COPY_HINT
#define TW_COPY_HINT ".L2::256B"
#endif
#ifndef TW_STAGES
#define TW_STAGES 4
#endif
#ifndef TW_EBLOCKS
#define TW_EBLOCKS 3
#endif
#ifdef TW_TRACE
#define STAMP(i) if (threadIdx.x == 0) { unsigned long long t_; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t_)::"memory"); ((unsigned long long*)p.hidden)[blockIdx.x * 16 + i] = t_; }
#else
#define STAMP(i)
#endif
#ifndef TW_MINS
#define TW_MINS 12
#endif
#ifndef TW_RL
#define TW_RL 64
#endif
#ifndef TW_RP
#define TW_RP 120
#endif
#ifndef TW_RS
#define TW_RS 208
#endif
#ifndef TW_DT
#define TW_DT 64
#endif
#ifndef TW_DC
#define TW_DC 2
#endif
#ifndef TW_QT
#define TW_QT 64
#endif
#ifndef TW_QS
#define TW_QS 2
#endif
