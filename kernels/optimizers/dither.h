// Stochastic rounding to bfloat16. The random bits are a hash of the step's number, the tensor's
// size and salt, and the element's place and gradient. Every replica and every resumed run draws
// the same ones, with no generator to save. Shards draw different ones, even if nobody knows them
// for shards, since their gradients differ. W is u32 or a vector of them.
#pragma once

#include "rule.h"

namespace opkiln {

// MurmurHash3's finalizer.
template <class W>
OPKILN_RULE W scrambled(W x) {
  x = (x ^ x >> 16) * 0x85ebca6bU;
  x = (x ^ x >> 13) * 0xc2b2ae35U;
  return x ^ x >> 16;
}

// The part of a seed that is the same at every step.
OPKILN_RULE u32 identity_of(const Item& item) {
  return scrambled(u32(item.size) + scrambled(item.salt));
}

OPKILN_RULE u32 seed_of(u32 identity, u32 step_number) { return scrambled(identity + step_number); }

OPKILN_RULE u32 seed_of(const Item& item) {
  return seed_of(identity_of(item), u32(i64(item.position.step_number)));
}

template <class W>
OPKILN_RULE W noise_at(u32 seed, W element, W gradient_bits) {
  return scrambled(element + seed + gradient_bits);
}

// An operand's 16 bits of an element's noise. Any two of p, m and v get independent ones.
// AMSGrad's largest v gets those of v, and so stays no smaller.
template <class W>
OPKILN_RULE W share_of(int operand, W noise) {
  if (operand == Operand::p) {
    return noise & 0xffffU;
  }
  return operand == Operand::m ? (noise & 0xffffU) ^ noise >> 16 : noise >> 16;
}

// Takes a float's bits to those of a neighbouring bfloat16, each as likely as it is near.
template <class W>
OPKILN_RULE W dithered(int operand, W bits, W noise) {
  // The sum could carry a NaN's payload into its sign.
  return (bits & 0x7fffffffU) > 0x7f800000U ? bits
                                            : (bits + share_of(operand, noise)) & 0xffff0000U;
}

OPKILN_RULE float dithered_number(int operand, float number, u32 noise) {
  return bit_cast<float>(dithered(operand, bit_cast<u32>(number), noise));
}

}  // namespace opkiln
