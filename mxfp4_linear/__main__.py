from mxfp4_linear.cli import main

main()
