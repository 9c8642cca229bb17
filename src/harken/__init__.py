"""Attention, Transformer and Conformer blocks that never compute on padding."""

from harken import functional, ops, plot, testing
from harken.blocks.branchformer import BranchformerBlock, BranchformerEncoder
from harken.blocks.conformer import ConformerBlock, ConformerEncoder
from harken.blocks.decoder import DecoderBlock, TransformerDecoder
from harken.blocks.downsampled import Downsampled
from harken.blocks.recurrent_decoder import RecurrentDecoder
from harken.blocks.stack import CrossStack, ResizingStack, Stack
from harken.blocks.transformer import TransformerBlock, TransformerEncoder
from harken.blocks.two_way import TwoWayAttention
from harken.core import masks
from harken.core.context import Context
from harken.core.cross import CrossModule
from harken.core.errors import Unsupported
from harken.core.module import ItemModule, ResizingModule, SequenceModule
from harken.core.packed import Packed, cat, pack
from harken.core.recorder import Recording, record
from harken.core.window import Window
from harken.data.collation import collate
from harken.data.sampler import FrameBudgetSampler
from harken.data.windows import WindowSampler
from harken.interop import accelerate, convert
from harken.layers.alignment import ContentAttention, KeyValueAttention, LocationAwareAttention
from harken.layers.attention import MultiHeadAttention
from harken.layers.attention_kinds import NystromAttention, SingleHeadAttention
from harken.layers.basic import Dropout, Linear
from harken.layers.convolution import ConformerConvolution, Convolution, DepthwiseConvolution
from harken.layers.embedding import Embedding
from harken.layers.feed_forward import (
    ConvolutionalFeedForward,
    FeedForward,
    GatedFeedForward,
    TwoLayer,
)
from harken.layers.gating import ConvolutionalGating
from harken.layers.hypermixing import HyperMixing
from harken.layers.initialization import init_xavier
from harken.layers.light_gru import LightGRU
from harken.layers.noise import GaussianNoise, ModalityDropout
from harken.layers.norms import BatchNorm, FeatureNorm, ItemNorm, ScaleNorm, UtteranceNorm
from harken.layers.pooling import Pooling
from harken.layers.positions import (
    AlibiPositions,
    LearnedPositions,
    Positions,
    RelativePositions,
    RotaryPositions,
    SinusoidalPositions,
)
from harken.layers.recurrent import RecurrentEncoder
from harken.layers.strided import StridedConvolution
from harken.layers.subsampling import ConvolutionalSubsampling
from harken.models.classifiers import Classifier, FrameClassifier, PooledEncoder
from harken.models.ctc import CTCModel, ctc_greedy, ctc_loss, ctc_search
from harken.models.fusion import LateFusion
from harken.models.language import LanguageModel, Predictor
from harken.models.lattice import Lattice, join, transducer_loss
from harken.models.seq2seq import SequenceToSequence
from harken.models.transducer import Transducer
from harken.ops import attention_route, rotate, sinusoids
from harken.runtime.decoding import Decoding
from harken.runtime.exporting import export
from harken.runtime.freezing import freeze, quantize
from harken.runtime.language_scorer import LanguageModelScorer
from harken.runtime.scorers import CTCPrefixScorer, Scorer
from harken.runtime.search import Hypothesis
from harken.runtime.streaming import Stream, stream
from harken.speech.audio import read_audio
from harken.speech.augmentation import SpecAugment
from harken.speech.captions import Captions
from harken.speech.containers import AudioError
from harken.speech.ctc import CTCRecognizer
from harken.speech.features import LogMel
from harken.speech.phrases import PhraseScorer
from harken.speech.recognizer import Recognizer
from harken.speech.seq2seq import AttentionRecognizer
from harken.speech.transcripts import Transcript, Word
from harken.speech.transducer import TransducerRecognizer
from harken.store import load, save

__all__ = [
    "AlibiPositions",
    "AttentionRecognizer",
    "AudioError",
    "BatchNorm",
    "BranchformerBlock",
    "BranchformerEncoder",
    "CTCModel",
    "CTCPrefixScorer",
    "CTCRecognizer",
    "Captions",
    "Classifier",
    "ConformerBlock",
    "ConformerConvolution",
    "ConformerEncoder",
    "ContentAttention",
    "Context",
    "Convolution",
    "ConvolutionalFeedForward",
    "ConvolutionalGating",
    "ConvolutionalSubsampling",
    "CrossModule",
    "CrossStack",
    "DecoderBlock",
    "Decoding",
    "DepthwiseConvolution",
    "Downsampled",
    "Dropout",
    "Embedding",
    "FeatureNorm",
    "FeedForward",
    "FrameBudgetSampler",
    "FrameClassifier",
    "GatedFeedForward",
    "GaussianNoise",
    "HyperMixing",
    "Hypothesis",
    "ItemModule",
    "ItemNorm",
    "KeyValueAttention",
    "LanguageModel",
    "LanguageModelScorer",
    "LateFusion",
    "Lattice",
    "LearnedPositions",
    "LightGRU",
    "Linear",
    "LocationAwareAttention",
    "LogMel",
    "ModalityDropout",
    "MultiHeadAttention",
    "NystromAttention",
    "Packed",
    "PhraseScorer",
    "PooledEncoder",
    "Pooling",
    "Positions",
    "Predictor",
    "Recognizer",
    "Recording",
    "RecurrentDecoder",
    "RecurrentEncoder",
    "RelativePositions",
    "ResizingModule",
    "ResizingStack",
    "RotaryPositions",
    "ScaleNorm",
    "Scorer",
    "SequenceModule",
    "SequenceToSequence",
    "SingleHeadAttention",
    "SinusoidalPositions",
    "SpecAugment",
    "Stack",
    "Stream",
    "StridedConvolution",
    "Transcript",
    "Transducer",
    "TransducerRecognizer",
    "TransformerBlock",
    "TransformerDecoder",
    "TransformerEncoder",
    "TwoLayer",
    "TwoWayAttention",
    "Unsupported",
    "UtteranceNorm",
    "Window",
    "WindowSampler",
    "Word",
    "accelerate",
    "attention_route",
    "cat",
    "collate",
    "convert",
    "ctc_greedy",
    "ctc_loss",
    "ctc_search",
    "export",
    "freeze",
    "functional",
    "init_xavier",
    "join",
    "load",
    "masks",
    "ops",
    "pack",
    "plot",
    "quantize",
    "read_audio",
    "record",
    "rotate",
    "save",
    "sinusoids",
    "stream",
    "testing",
    "transducer_loss",
]
